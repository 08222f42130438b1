// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The XDP balancer: finds a packet's service and bucket, and sends it through a tunnel to the bucket's backend.

#include "balancer.h"
#include "counters.h"
#include "dissect.h"
#include "front.h"
#include "toobig.h"

EXPORT(enum, drop);
EXPORT(enum, feature);
EXPORT(enum, limit);
EXPORT(enum, image_limit);
EXPORT(enum, maglev);
EXPORT(enum, service_flag);
EXPORT(enum, backend_flag);
EXPORT(struct, header);
EXPORT(struct, backend);
EXPORT(struct, detail);
EXPORT(struct, prefix);
EXPORT(struct, service);

// The tunnel's source port is in the dynamic range, from bits of the hash that no bucket uses.
#define SOURCE_PORT(hash) (0xc000 | (hash) >> 50)
#define FLOW_LABEL(hash) ((hash) >> 44)

// packet is what the tunnel needs to know of a client's packet.
struct packet {
	u64 hash;
	u32 link_size;
	u32 length;
	u32 dscp; // in place, without the ECN bits
	bool v6;
	bool is_error;
};

INLINE int drop(enum drop reason)
{
	count(reason, 0);
	return XDP_DROP;
}

static __noinline int too_big(struct xdp_md *ctx, u32 link_size, bool v6, u32 mtu)
{
	if (!(v6 ? reply_too_big(ctx, link_size, true, mtu) : reply_too_big(ctx, link_size, false, mtu)))
		return drop(DROP_TOO_BIG_UNANSWERED);
	count(DROP_TOO_BIG, 0);
	return XDP_TX;
}

INLINE const struct backend *backend_at(const struct header *image, u32 index)
{
	return image_at(image, sizeof(*image) + index * sizeof(struct backend));
}

INLINE bool is_ip6(const struct backend *backend)
{
	return HAS(BACKEND6) && backend->flags & BACKEND_IP6;
}

// encapsulate sends a packet to a backend. gue_size is 0 for FOU, and covers the hop if there is one.
INLINE int encapsulate(struct xdp_md *ctx, const struct header *image, const struct service *service, const struct packet *packet,
		       const struct backend *to, const struct backend *hop, const u32 gue_size, const bool outer6)
{
	const u32 udp_size = sizeof(struct udp) + gue_size;
	const u32 added = IP_SIZE(outer6) + udp_size;
	// The first backend may have to pass the packet on under a longer outer header.
	const u32 overhead = IP_SIZE(outer6 || gue_size == sizeof(struct gue) + 16) + udp_size;
	const bool local = to->flags & BACKEND_LOCAL;

	if (unlikely(packet->length + overhead > to->mtu)) {
		if (to->mtu <= overhead)
			return drop(DROP_UNREACHABLE);
		if (packet->is_error)
			return drop(DROP_TOO_BIG_UNANSWERED);
		return too_big(ctx, packet->link_size, packet->v6, to->mtu - overhead);
	}

	u32 link_size = ETHER_SIZE;
	if (HAS(VLAN))
		link_size = local ? packet->link_size : to->vlan ? ETHER_SIZE + VLAN_SIZE : ETHER_SIZE;
	if (unlikely(bpf_xdp_adjust_head(ctx, packet->link_size - link_size - added)))
		return drop(DROP_NO_HEADROOM);

	void *frame = (void *)(long)ctx->data, *ip = frame + link_size;
	// The client's packet is longer than any GUE header, so one bound serves every format.
	if (unlikely(ip + IP_SIZE(outer6) + sizeof(struct udp) + sizeof(struct gue) + 16 > (void *)(long)ctx->data_end))
		return drop(DROP_MALFORMED);
	// A packet for this host keeps its addresses and tag. The type overwrites the tag's place if there is none.
	if (unlikely(local)) {
		const void *old = frame + (added & 0xff);
		OPAQUE(old);
		if (old + 16 > (void *)(long)ctx->data_end)
			return drop(DROP_MALFORMED);
		U64(frame, 0) = U64(old, 0);
		U64(frame, 8) = U64(old, 8);
	} else {
		U64(frame, 0) = U64(to->macs, 0);
		U64(frame, 8) = U64(to->macs, 8);
	}
	U16(ip, -2) = bpf_htons(outer6 ? ETHER_IP6 : ETHER_IP4);

	if (outer6)
		ip6_write(ip, packet->dscp, FLOW_LABEL(packet->hash), packet->length + udp_size, PROTO_UDP, (void *)to->source,
			  (void *)to->address);
	else
		ip4_write(ip, packet->dscp, packet->length + added, PROTO_UDP, to->source[0], to->address[0]);

	struct udp *udp = ip + IP_SIZE(outer6);
	udp->source = bpf_htons(SOURCE_PORT(packet->hash));
	udp->destination = gue_size ? image->gue : packet->v6 ? image->fou6 : image->fou4;
	U32(udp, 4) = bpf_htons(packet->length + udp_size);

	if (gue_size) {
		struct gue *gue = (void *)(udp + 1);
		const bool has_hop = gue_size > sizeof(*gue), hop6 = gue_size == sizeof(*gue) + 16;
		*gue = (struct gue){
			.words = gue_size / 4 - 1,
			.protocol = packet->v6 ? PROTO_IP6 : PROTO_IP4,
			.hop_family = bpf_htons(hop6 ? GUE_HOPS_IP6 : GUE_HOPS_IP4),
			.hop_count = has_hop,
		};
		if (has_hop)
			address_store(gue + 1, (void *)hop->address, hop6);
	}

	count(service->counter, packet->length);
	count(to->counter, packet->length);
	if (unlikely(local))
		return XDP_PASS;
	if (likely(!to->interface || to->interface == ctx->ingress_ifindex))
		return XDP_TX;
	return bpf_redirect(to->interface, 0);
}

INLINE int forward(struct xdp_md *ctx, const struct header *image, const struct service *service, const struct packet *packet,
		   u32 slots)
{
	if (unlikely((u16)slots == NO_BACKEND))
		return drop(DROP_NO_BACKEND);

	const struct backend *to = backend_at(image, (u16)slots), *hop = to;
	u32 gue_size = 0;
	if (service->flags & SERVICE_GUE) {
		gue_size = sizeof(struct gue);
		if (slots >> 16 != NO_BACKEND) {
			const struct backend *previous = backend_at(image, slots >> 16);
			// A UDP flow shows no start, so only the previous backend can tell whether it is an old one.
			if (service->first >> 16 == PROTO_TCP) {
				hop = previous;
				gue_size += is_ip6(hop) ? 16 : 4;
			} else if (previous->mtu) {
				to = previous;
				gue_size += is_ip6(hop) ? 16 : 4;
			}
		}
	}
	if (is_ip6(to))
		return encapsulate(ctx, image, service, packet, to, hop, gue_size, true);
	return encapsulate(ctx, image, service, packet, to, hop, gue_size, false);
}

INLINE int balance(struct xdp_md *ctx, const void *ip, const void *end, u32 link_size, const bool v6)
{
	struct flow flow;

	if (ip + IP_SIZE(v6) > end)
		return XDP_PASS;
	const struct header *image = image_get();
	if (unlikely(!image))
		return XDP_PASS;
	address_load(&flow.vip, ip_destination(ip, v6), v6);
	const struct service *service = trie_find(image, v6 ? image->vips6 : image->vips4, &flow.vip, v6);
	if (!service)
		return XDP_PASS;

	enum parsed parsed = parse_flow(ip, end, v6, &flow);
	if (unlikely(parsed == PARSED_MALFORMED))
		return drop(DROP_MALFORMED);
	if (unlikely(parsed == PARSED_OTHER))
		return drop(DROP_NO_SERVICE);
	if (unlikely(parsed == PARSED_LATER_FRAGMENT)) {
		u32 passes = flow.protocol == PROTO_TCP ? VIP_PASSES_TCP : flow.protocol == PROTO_UDP ? VIP_PASSES_UDP : 0;
		return service->flags & passes ? XDP_PASS : drop(DROP_FRAGMENT);
	}
	if (unlikely(flow.length > end - ip) && link_size + flow.length > bpf_xdp_get_buff_len(ctx))
		return drop(DROP_MALFORMED);

	service = service_find(image, service, flow.protocol, flow.vip_port);
	if (unlikely(!service))
		return drop(DROP_NO_SERVICE);
	const u32 flags = service->flags;
	if (unlikely(flags & SERVICE_PASS))
		return XDP_PASS;
	if (unlikely(parsed == PARSED_FIRST_FRAGMENT))
		return drop(DROP_FRAGMENT);
	if (HAS(CLIENTS) && flags & SERVICE_CLIENTS) {
		const struct detail *detail = image_at(image, service->detail);
		if (!trie_find(image, v6 ? detail->clients6 : detail->clients4, &flow.client, v6))
			return drop(DROP_CLIENT);
	}

	struct packet packet = {
		.link_size = link_size,
		.length = flow.length,
		.dscp = (v6 ? bpf_ntohs(U16(ip, 0)) >> 4 : ((struct ip4 *)ip)->tos) & 0xfc,
		.v6 = v6,
		.is_error = parsed == PARSED_ICMP_ERROR,
	};
	__be16 port = flags & SERVICE_HASH_SOURCE ? 0 : flow.client_port;
	u32 slots;
	if (!(flags & SERVICE_ADAPTIVE)) {
		packet.hash = maglev_hash(&flow.client, port, v6);
		slots = service_slots(image, service, maglev_bucket(packet.hash));
	} else {
		const u32 payload = flow.transport + sizeof(struct udp);
		if (!(HAS(SESSION) && flags & SERVICE_HASH_SESSION && !packet.is_error &&
		      session_hash(ctx, image, image_at(image, service->detail), link_size + payload, flow.length - payload,
				   &packet.hash)))
			packet.hash = keyed_hash(image->key, &flow.client, port, v6);
		slots = service_slots(image, service, packet.hash & service->bucket_mask);
		if (HAS(QUIC) && flags & SERVICE_HASH_QUIC && !packet.is_error) {
			u32 named = quic_backend(ctx, image, image_at(image, service->detail), link_size + payload,
						 flow.length - payload);
			if (named != NO_BACKEND)
				slots = (u32)NO_BACKEND << 16 | named;
		}
	}
	return forward(ctx, image, service, &packet, slots);
}

SEC("xdp.frags")
int balancer(struct xdp_md *ctx)
{
	const void *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	u32 link_size = ETHER_SIZE;

	if (frame + ETHER_SIZE + VLAN_SIZE > end)
		return XDP_PASS;
	__be16 type = U16(frame, 12);
	if (HAS(VLAN) && type == bpf_htons(ETHER_VLAN)) {
		type = U16(frame, 16);
		link_size += VLAN_SIZE;
	}
	if (HAS(VIP4) && likely(type == bpf_htons(ETHER_IP4)))
		return balance(ctx, frame + link_size, end, link_size, false);
	if (HAS(VIP6) && type == bpf_htons(ETHER_IP6))
		return balance(ctx, frame + link_size, end, link_size, true);
	return XDP_PASS;
}

char program_license[] SEC("license") = "Dual BSD/GPL";
