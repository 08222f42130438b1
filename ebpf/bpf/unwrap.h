// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Hands the client's packet to this host.
#pragma once

#include "redirector.h"

// The bits to set in the mark of unwrapped packets.
volatile const u32 mark;

// Whether packets come through a bridge, and may be received a second time.
volatile const bool behind_bridge;

enum { LOOPBACK = 1 };

// mark_congested carries the underlay's congestion mark over to a client's packet that can take it (RFC 6040).
INLINE void mark_congested(struct __sk_buff *skb, bool v6)
{
	const u16 bits = v6 ? bpf_htons(ECN_MASK << 4) : bpf_htons(ECN_MASK);
	u16 before, after;

	if (bpf_skb_load_bytes(skb, ETHER_SIZE, &before, sizeof(before)) || !(before & bits))
		return;
	after = before | bits;
	// In IPv4 the header's checksum makes up for the change, so the sum of the packet stays the same.
	bpf_skb_store_bytes(skb, ETHER_SIZE, &after, sizeof(after), v6 ? BPF_F_RECOMPUTE_CSUM : 0);
	if (!v6)
		bpf_l3_csum_replace(skb, ETHER_SIZE + __builtin_offsetof(struct ip4, checksum), before, after, sizeof(after));
}

// room_mode says where to take bytes out: after the Ethernet header, unless they are as few as FOU's in IPv4. The kernel
// moves that header with an instruction that takes AMD's Zen 3 seven times as long over less than 32 bytes. So the two IP
// headers change places, which keeps the packet's sum, and the bytes go from behind the first.
INLINE u32 room_mode(struct __sk_buff *skb, const struct visit *v)
{
	void *outer = FRAME(skb) + ETHER_SIZE, *inner = outer + sizeof(struct ip4) + sizeof(struct udp);

	if (v->inner6 || v->inner != ETHER_SIZE + sizeof(struct ip4) + sizeof(struct udp) || unlikely(inner + sizeof(struct ip4) > END(skb)))
		return BPF_ADJ_ROOM_MAC;
	for (int at = 0; at < sizeof(struct ip4); at += 4) {
		const u32 word = U32(outer, at);
		U32(outer, at) = U32(inner, at);
		U32(inner, at) = word;
	}
	return BPF_ADJ_ROOM_NET;
}

// unwrap removes the outer headers, and hands the client's packet to this host.
INLINE int unwrap(struct __sk_buff *skb, const struct visit *v)
{
	const bool outer6 = v->outer6;
	const void *outer = FRAME(skb) + ETHER_SIZE;
	const struct udp *udp = outer + IP_SIZE(outer6);

	if (unlikely((void *)(udp + 1) > END(skb)))
		return drop(DROP_MALFORMED);
	const bool has_outer_checksum = udp->checksum;
	const u8 class = traffic_class(outer, outer6);
	int excess = v->inner - ETHER_SIZE;

	if (likely(v->counter))
		count_client(skb, v, v->counter);
	skb->mark |= mark;
	// Linux 6.1 has no other way to tell the kernel that the family changes. It resizes the outer header too.
	if (v->inner6 != outer6) {
		const __be16 type = ether_type(v->inner6);
		if (bpf_skb_change_proto(skb, type, 0) || bpf_skb_store_bytes(skb, ETHER_SIZE - sizeof(type), &type, sizeof(type), 0))
			return drop(DROP_REWRITE_FAILED);
		excess += IP_SIZE(v->inner6) - IP_SIZE(outer6);
	}
	// A verdict on the outer packet must not stand for the inner one. Removing the headers forgets all verdicts. Only an
	// outer checksum can have a second one behind it, which is worth another call to keep.
	const u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | (has_outer_checksum ? BPF_F_ADJ_ROOM_NO_CSUM_RESET : 0);
	if (unlikely(bpf_skb_adjust_room(skb, -excess, room_mode(skb, v), flags)))
		return drop(DROP_REWRITE_FAILED);
	if (has_outer_checksum)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	if (unlikely((class & ECN_MASK) == ECN_CONGESTED))
		mark_congested(skb, v->inner6);
	if (likely(skb->ifindex != LOOPBACK && !behind_bridge) || (v->is_probe && v->inner6 == outer6))
		return PASS;
	// With br_netfilter, the bridge has run PREROUTING on the outer packet, and the kernel would not run it again for the
	// client's, which would so miss DNAT. Receiving the packet anew makes the kernel forget that.
	if (skb->ifindex != LOOPBACK)
		return bpf_redirect(skb->ifindex, BPF_F_INGRESS);

	// Over lo, the outer packet's route and conntrack entry come along. Receiving the packet anew sheds them, and on
	// an outside interface it meets the same firewall rules and reverse path check as any client's packet.
	const struct header *image = image_get();
	if (!image || bpf_skb_store_bytes(skb, 0, image->mac, sizeof(image->mac), 0))
		return drop(DROP_REWRITE_FAILED);
	return bpf_redirect(image->interface, BPF_F_INGRESS);
}
