// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Reads and checks the outer headers of a tunnel packet.
#pragma once

#include "marks.h"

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
	if (!gue.words)
		return true;
	v->has_private_word = true;
	read_gue_marks(v, &gue);
	if (gue.next_hop >= gue.hop_count)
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
	v->inner6 = port == image->fou6;
	if (port == image->gue && !read_gue(skb, v))
		return drop(DROP_MALFORMED);
	if (!v->has_private_word)
		read_port_marks(v, ip, v6);
	if (unlikely(v->request == REQUEST_ASK || v->request == REQUEST_RETURN)) {
		v->has_hop = true;
		v->hop = sender;
		v->hop6 = v6;
		v->hop_request = v->request == REQUEST_ASK ? REQUEST_NEXT : REQUEST_KEEP;
		v->hop_cursor = v->cursor;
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
