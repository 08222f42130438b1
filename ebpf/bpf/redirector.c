// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The TC redirector: unwraps a tunnel packet for this host, or sends it on to a backend that may hold its connection.

#include "holds.h"
#include "path.h"
#include "redirector.h"
#include "send.h"
#include "tunnel.h"
#include "unwrap.h"

EXPORT(enum, drop);
EXPORT(enum, peer_flag);
EXPORT(enum, holder_limit);
EXPORT(enum, holders_flag);
EXPORT(enum, member_flag);
EXPORT(struct, header);
EXPORT(struct, peer);
EXPORT(struct, holders);
EXPORT(struct, holder_table);

volatile const bool no_second_hop;

// Of a frame, this is enough for every header that is read in place.
enum { LINEAR_SIZE = 256 };

// no_service still lets this host answer a first hop, whose path would otherwise end at a holder with an old image.
INLINE int no_service(struct visit *v, enum parsed parsed)
{
	if (v->request != REQUEST_ASK || no_second_hop || (parsed != PARSED_FLOW && parsed != PARSED_ICMP_ERROR))
		return drop(DROP_NO_SERVICE);
	v->unserved = true;
	return GO_ON;
}

// read_inner sets `movable` to the packet's service, if that lets the packet go to another backend.
INLINE int read_inner(struct __sk_buff *skb, const struct header *image, struct visit *v, const struct service **movable, const bool v6)
{
	const void *frame = FRAME(skb), *end = END(skb), *ip = frame + (v->inner & 0xff);

	if (unlikely(ip + IP_SIZE(v6) > end))
		return drop(DROP_MALFORMED);
	const enum parsed parsed = parse_flow(ip, end, v6, &v->flow);
	if (unlikely(parsed == PARSED_MALFORMED || v->flow.length > v->payload || v->flow.length < IP_SIZE(v6)))
		return drop(DROP_MALFORMED);
	// UDP GRO has joined several tunnel packets, and a program cannot part them.
	if (unlikely(skb->gso_size && v->flow.length < v->payload))
		return drop(DROP_COALESCED);
	v->is_error = parsed == PARSED_ICMP_ERROR;

	const struct service *service = trie_find(image, v6 ? image->vips6 : image->vips4, &v->flow.vip, v6);
	if (unlikely(!service)) {
		const struct peer *peer = peer_find(image, &v->flow.vip, v6);
		if (!peer || !(peer->flags & PEER_SELF))
			return no_service(v, parsed);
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
		return no_service(v, parsed);

	v->counter = service->counter;
	v->hop_counter = service->detail;
	if (no_second_hop || service->flags & SERVICE_DATAGRAM || parsed == PARSED_FIRST_FRAGMENT)
		v->has_hop = false;
	else
		*movable = service;
	return GO_ON;
}

// read_client finds the service of the client's packet.
STEP read_client(struct __sk_buff *skb, struct visit *v)
{
	const struct header *image = image_get();
	const struct service *movable = NULL;

	if (!v || !image)
		return TC_ACT_SHOT;
	linearize(skb, LINEAR_SIZE);
	const int action = v->inner6 ? read_inner(skb, image, v, &movable, true) : read_inner(skb, image, v, &movable, false);
	if (movable && (v->request == REQUEST_NONE || v->request == REQUEST_NEXT))
		return find_hop(image, movable, v);
	return action;
}

// find_way finds the packet's service and its hop, both in the same image.
INLINE int find_way(struct __sk_buff *skb, struct visit *v)
{
	v->holders = 0;
	const int action = read_client(skb, v);

	return action == GO_ON && v->holders ? find_holder(skb, v) : action;
}

// not_held deals with a packet whose connection is not on this host.
INLINE int not_held(struct __sk_buff *skb, const struct visit *v)
{
	if (v->has_hop)
		return send_on(skb, v);
	// TCP sends it again. Where connections do not show, every packet would look unclaimed, so none is dropped.
	return v->visible ? drop(DROP_UNCLAIMED) : GO_ON;
}

SEC("tc")
int redirector(struct __sk_buff *skb)
{
	struct visit v = {};
	int action = read_tunnel(skb, &v);

	if (action == GO_ON)
		action = find_way(skb, &v);
	// A swap waits for the programs that are running, so no packet meets a second one.
	if (unlikely(action == SWAPPED))
		action = find_way(skb, &v);
	if (action == GO_ON && (v.has_hop || v.needs_claim) && (v.missed_here || !stays(skb, &v)))
		action = not_held(skb, &v);
	if (action != GO_ON)
		return action;
	return unlikely(v.unserved) ? drop(DROP_NO_SERVICE) : unwrap(skb, &v);
}

char program_license[] SEC("license") = "Dual BSD/GPL";
