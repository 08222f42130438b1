// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The TC redirector: unwraps a tunnel packet for this host, or sends it on to the backend that may hold its connection.

#include <linux/pkt_cls.h>

#include "counters.h"
#include "holds.h"
#include "redirector.h"
#include "siphash.h"

EXPORT(enum, drop);
EXPORT(enum, peer_flag);
EXPORT(struct, header);
EXPORT(struct, peer);

// The bits to set in the mark of unwrapped packets.
volatile const u32 mark;
volatile const bool no_second_hop;

// Filters after this one still see the packet.
#define PASS TC_ACT_UNSPEC

enum {
	LOOPBACK = 1,
	LINEAR_SIZE = 256, // of a frame, enough for every header that is read in place
	ECN_MASK = 3,
	ECN_CONGESTED = 3,
};

#define FRAME(skb) ((void *)(long)(skb)->data)
#define END(skb) ((void *)(long)(skb)->data_end)

INLINE int drop(enum drop reason)
{
	count(reason, 0);
	return TC_ACT_SHOT;
}

INLINE __be16 ether_type(bool v6)
{
	return v6 ? bpf_htons(ETHER_IP6) : bpf_htons(ETHER_IP4);
}

INLINE u8 traffic_class(const void *ip, bool v6)
{
	return v6 ? bpf_ntohs(U16(ip, 0)) >> 4 : ((struct ip4 *)ip)->tos;
}

// linearize makes a frame's first bytes readable in place. Drivers may leave all but the Ethernet header in pages.
INLINE void linearize(struct __sk_buff *skb, const u32 size)
{
	const u32 wanted = skb->len < size ? skb->len : size;

	if (unlikely(END(skb) - FRAME(skb) < wanted))
		bpf_skb_pull_data(skb, wanted);
}

INLINE const struct peer *peer_at(const struct header *image, u32 index)
{
	return image_at(image, sizeof(*image) + index * sizeof(struct peer));
}

INLINE const struct peer *peer_find(const struct header *image, const union address *address, bool v6)
{
	const u32 *index = trie_find(image, v6 ? image->peers6 : image->peers4, address, v6);

	return index ? peer_at(image, *index) : NULL;
}

// read_gue also takes a header without private data, as the kernel's own tunnels send it.
INLINE bool read_gue(struct __sk_buff *skb, struct visit *v)
{
	struct gue gue __attribute__((aligned(8)));

	// A version or the control bit makes `words` too large.
	if (bpf_skb_load_bytes(skb, v->inner, &gue, sizeof(gue)) || gue.words > 31 || gue.flags ||
	    (gue.protocol != PROTO_IP4 && gue.protocol != PROTO_IP6))
		return false;
	const u32 size = 4 + 4 * gue.words, hops = v->inner + sizeof(gue);
	if (size > v->payload)
		return false;
	v->is_gue = true;
	v->inner6 = gue.protocol == PROTO_IP6;
	v->inner += size;
	v->payload -= size;
	if (!gue.words || gue.next_hop >= gue.hop_count)
		return true;

	v->has_hop = true;
	v->hop6 = gue.hop_family == bpf_htons(GUE_HOPS_IP6);
	const u32 hop_size = v->hop6 ? 16 : 4;
	if ((gue.hop_family && !v->hop6) || hops + gue.hop_count * hop_size > v->inner)
		return false;
	return !bpf_skb_load_bytes(skb, hops + gue.next_hop * hop_size, &v->hop, hop_size);
}

INLINE int read_outer(struct __sk_buff *skb, struct visit *v, const bool v6)
{
	const u32 size = IP_SIZE(v6) + sizeof(struct udp);
	union address sender, receiver;

	linearize(skb, ETHER_SIZE + size);
	const void *ip = FRAME(skb) + ETHER_SIZE;
	const struct ip4 *ip4 = ip;
	const struct ip6 *ip6 = ip;
	const struct udp *udp = ip + IP_SIZE(v6);
	if (ip + size > END(skb))
		return PASS;
	if (v6 ? ip6->next != PROTO_UDP :
		 ip4->protocol != PROTO_UDP || ip4->version_length != 0x45 || ip4->fragment & bpf_htons(IP4_OFFSET))
		return PASS;
	const struct header *image = image_get();
	const __be16 port = udp->destination;
	if (!image || !port || (port != image->gue && port != image->fou4 && port != image->fou6))
		return PASS;
	address_load(&receiver, ip_destination(ip, v6), v6);
	const struct peer *self = peer_find(image, &receiver, v6);
	if (!self || !(self->flags & PEER_SELF))
		return PASS;

	address_load(&sender, ip_source(ip, v6), v6);
	if (unlikely(!trie_find(image, v6 ? image->senders6 : image->senders4, &sender, v6)))
		return drop(DROP_UNKNOWN_SENDER);
	if (unlikely(!v6 && ip4->fragment & bpf_htons(IP4_MORE_FRAGMENTS)))
		return drop(DROP_OUTER_FRAGMENT);
	const u32 length = v6 ? sizeof(*ip6) + bpf_ntohs(ip6->payload_length) : bpf_ntohs(ip4->length);
	if (unlikely(length < size || ETHER_SIZE + length > skb->len || IP_SIZE(v6) + bpf_ntohs(udp->length) != length))
		return drop(DROP_MALFORMED);

	v->outer6 = v6;
	v->inner = ETHER_SIZE + size;
	v->payload = length - size;
	v->source_port = bpf_ntohs(udp->source);
	v->congested = (traffic_class(ip, v6) & ECN_MASK) == ECN_CONGESTED;
	if (port == image->gue)
		return read_gue(skb, v) ? GO_ON : drop(DROP_MALFORMED);
	v->inner6 = port == image->fou6;
	if ((v->source_port & 0xff00) == PORT_RETURN) {
		v->has_hop = true;
		v->hop = sender;
		v->hop6 = v6;
		v->hop_mark = PORT_KEEP;
	}
	return GO_ON;
}

// read_tunnel passes all but tunnel packets for this host.
STEP read_tunnel(struct __sk_buff *skb, struct visit *v)
{
	if (v && skb->protocol == bpf_htons(ETHER_IP4))
		return read_outer(skb, v, false);
	if (v && skb->protocol == bpf_htons(ETHER_IP6))
		return read_outer(skb, v, true);
	return PASS;
}

// find_other takes the second hop of a FOU packet from this host's copy of the table: the slot that is not this host.
// Where neither is, the sender's table is older or newer than ours, and the current backend is the best guess.
INLINE void find_other(const struct header *image, const struct service *service, struct visit *v, const bool v6)
{
	const __be16 port = service->flags & SERVICE_HASH_SOURCE ? 0 : v->flow.client_port;
	const u32 bucket = service->flags & SERVICE_ADAPTIVE ?
				   keyed_hash(image->key, &v->flow.client, port, v6) & service->bucket_mask :
				   maglev_bucket(maglev_hash(&v->flow.client, port, v6));
	const u32 slots = service_slots(image, service, bucket);
	u32 index = slots & 0xffff;

	if (index == NO_BACKEND || peer_at(image, index)->flags & PEER_SELF)
		index = slots >> 16;
	if (index == NO_BACKEND)
		return;
	const struct peer *other = peer_at(image, index);
	v->has_hop = true;
	v->hop6 = other->flags & PEER_IP6;
	address_load(&v->hop, other->address, true);
	// A UDP flow shows no start. If the other backend does not hold it either, it is new, and belongs here.
	v->hop_mark = v->flow.protocol == PROTO_UDP ? PORT_RETURN : PORT_KEEP;
}

INLINE int read_inner(struct __sk_buff *skb, struct visit *v, const bool v6)
{
	const struct header *image = image_get();
	const void *frame = FRAME(skb), *end = END(skb), *ip = frame + (v->inner & 0xff);

	if (unlikely(!image || ip + IP_SIZE(v6) > end))
		return drop(DROP_MALFORMED);
	const enum parsed parsed = parse_flow(ip, end, v6, &v->flow);
	if (unlikely(parsed == PARSED_MALFORMED || v->flow.length > v->payload || v->flow.length < IP_SIZE(v6)))
		return drop(DROP_MALFORMED);
	// UDP GRO has joined several tunnel packets, and a program cannot part them.
	if (unlikely(skb->gso_size && v->flow.length < v->payload))
		return drop(DROP_COALESCED);

	const struct service *service = trie_find(image, v6 ? image->vips6 : image->vips4, &v->flow.vip, v6);
	if (unlikely(!service)) {
		const struct peer *peer = peer_find(image, &v->flow.vip, v6);
		if (!peer || !(peer->flags & PEER_SELF))
			return drop(DROP_NO_SERVICE);
		v->is_probe = true;
		v->has_hop = false;
		return GO_ON;
	}
	if (unlikely(parsed == PARSED_OTHER))
		return drop(DROP_NO_SERVICE);
	// A later fragment shows no port. It is harmless without its first, which stays too.
	if (unlikely(parsed == PARSED_LATER_FRAGMENT)) {
		v->has_hop = false;
		return GO_ON;
	}
	service = service_find(image, service, v->flow.protocol, v->flow.vip_port);
	if (unlikely(!service))
		return drop(DROP_NO_SERVICE);

	v->is_error = parsed == PARSED_ICMP_ERROR;
	v->counter = service->counter;
	v->hop_counter = service->detail;
	if (no_second_hop || service->flags & SERVICE_DATAGRAM || parsed == PARSED_FIRST_FRAGMENT)
		v->has_hop = false;
	else if (service->flags & SERVICE_TWO_SLOTS && !v->is_gue && (v->source_port & 0xfe00) != PORT_KEEP)
		find_other(image, service, v, v6);
	return GO_ON;
}

// read_client finds the service of the client's packet, and its second hop.
STEP read_client(struct __sk_buff *skb, struct visit *v)
{
	if (!v)
		return TC_ACT_SHOT;
	linearize(skb, LINEAR_SIZE);
	return v->inner6 ? read_inner(skb, v, true) : read_inner(skb, v, false);
}

// readdress writes the outer headers for the second hop, over those of the right size.
INLINE bool readdress(struct __sk_buff *skb, const struct visit *v, const struct peer *to, u8 class, const bool v6)
{
	void *ip = FRAME(skb) + ETHER_SIZE;
	struct udp *udp = ip + IP_SIZE(v6);
	struct gue *gue = (void *)(udp + 1);

	if ((void *)(gue + 1) > END(skb))
		return false;
	const u16 length = bpf_ntohs(udp->length);
	if (v6)
		ip6_write(ip, class, v->source_port, length, PROTO_UDP, (void *)to->source, (void *)to->address);
	else
		ip4_write(ip, class, sizeof(struct ip4) + length, PROTO_UDP, to->source[0], to->address[0]);
	udp->checksum = 0;
	if (v->is_gue)
		gue->next_hop = gue->hop_count;
	else
		udp->source = bpf_htons(v->hop_mark | (v->source_port & 0xff));
	return true;
}

// send_on sends a packet to its second hop, unless that is this host.
STEP send_on(struct __sk_buff *skb, const struct visit *v)
{
	const struct header *image = image_get();
	const void *ip = FRAME(skb) + ETHER_SIZE;
	u32 mtu = 0;

	if (!v || !image || ip + sizeof(struct ip4) > END(skb))
		return TC_ACT_SHOT;
	const u8 class = traffic_class(ip, v->outer6);
	const bool v6 = v->hop6;
	const struct peer *to = v6 ? peer_find(image, &v->hop, true) : peer_find(image, &v->hop, false);
	// Keeping it would draw a reset. The client sends it again, and by then this host may know the backend.
	if (!to)
		return drop(DROP_UNKNOWN_HOP);
	if (to->flags & PEER_SELF)
		return GO_ON;
	if (!to->interface)
		return drop(DROP_HOP_UNREACHABLE);

	if (v6 != v->outer6 && bpf_skb_change_proto(skb, ether_type(v6), 0))
		return drop(DROP_REWRITE_FAILED);
	const long fit = bpf_check_mtu(skb, to->interface, &mtu, 0, 0);
	if (fit)
		return drop(fit < 0 ? DROP_HOP_UNREACHABLE : DROP_HOP_TOO_BIG);
	if (!(v6 ? readdress(skb, v, to, class, true) : readdress(skb, v, to, class, false)))
		return drop(DROP_REWRITE_FAILED);
	count(v->hop_counter, v->flow.length);
	// The kernel finds the route's gateway, and holds the packet while it resolves a neighbour.
	return bpf_redirect_neigh(to->interface, NULL, 0, 0);
}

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

// unwrap removes the outer headers, and hands the client's packet to this host.
STEP unwrap(struct __sk_buff *skb, const struct visit *v)
{
	if (!v)
		return TC_ACT_SHOT;
	int excess = v->inner - ETHER_SIZE;
	// Linux 6.1 has no other way to tell the kernel that the family changes. It resizes the outer header too.
	if (v->inner6 != v->outer6) {
		const __be16 type = ether_type(v->inner6);
		if (bpf_skb_change_proto(skb, type, 0) || bpf_skb_store_bytes(skb, ETHER_SIZE - sizeof(type), &type, sizeof(type), 0))
			return drop(DROP_REWRITE_FAILED);
		excess += IP_SIZE(v->inner6) - IP_SIZE(v->outer6);
	}
	if (bpf_skb_adjust_room(skb, -excess, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET))
		return drop(DROP_REWRITE_FAILED);
	// Otherwise the verdict on the outer checksum would stand for the inner one.
	bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	if (unlikely(v->congested))
		mark_congested(skb, v->inner6);
	skb->mark |= mark;
	if (v->counter)
		count(v->counter, v->flow.length);
	if (likely(skb->ifindex != LOOPBACK) || (v->is_probe && v->inner6 == v->outer6))
		return PASS;

	// Over lo, the outer packet's route and conntrack entry come along. Receiving the packet anew sheds them, and on
	// an outside interface it meets the same firewall rules and reverse path check as any client's packet.
	const struct header *image = image_get();
	if (!image || bpf_skb_store_bytes(skb, 0, image->mac, sizeof(image->mac), 0))
		return drop(DROP_REWRITE_FAILED);
	return bpf_redirect(image->interface, BPF_F_INGRESS);
}

SEC("tc")
int redirector(struct __sk_buff *skb)
{
	struct visit v = {};
	int action = read_tunnel(skb, &v);

	if (action == GO_ON)
		action = read_client(skb, &v);
	if (action == GO_ON && v.has_hop && !stays(skb, &v))
		action = send_on(skb, &v);
	return action == GO_ON ? unwrap(skb, &v) : action;
}

char program_license[] SEC("license") = "Dual BSD/GPL";
