// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Does this host hold the connection that a packet belongs to?
#pragma once

#include "redirector.h"

#include <bpf/bpf_core_read.h>

// has_conntrack is set where the kernel has the two conntrack functions below.
volatile const bool has_conntrack;

// The few kernel fields that are read. The loader finds their offsets in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct tcp_request_sock {
	u32 snt_isn;
};
struct tcp_sock {
	u32 snd_una, snd_nxt;
};
struct sock_common {
	u32 skc_tw_rcv_nxt, skc_tw_snd_nxt;
};
struct ip_ct_tcp_state {
	u32 td_end;
};
struct ip_ct_tcp {
	struct ip_ct_tcp_state seen[2];
	u8 state;
};
union nf_conntrack_proto {
	struct ip_ct_tcp tcp;
};
struct nf_conn {
	unsigned long status;
	union nf_conntrack_proto proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
	int netns_id, error;
	u8 l4proto, dir, reserved[2];
};

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, u32, struct bpf_ct_opts *, u32) __ksym __weak;
extern void bpf_ct_release(struct nf_conn *) __ksym __weak;
// From Linux 6.2. The verifier makes it no call at all.
extern void *bpf_rdonly_cast(const void *, u32 type) __ksym __weak;

// From the kernel's enum ip_conntrack_dir, ip_conntrack_status and tcp_conntrack.
enum { CT_ORIGINAL = 0, CT_REPLY = 1, CT_DNAT = 1 << 5 };
enum { CT_SYN_SENT = 1, CT_SYN_RECV = 2, CT_TIME_WAIT = 7, CT_CLOSE = 8 };

enum { TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10 };

// How far from a socket's sequence numbers those in a segment of its own connection may lie. A segment may be late, and
// an acknowledgement may come before the socket has noted what it sent.
enum { SEQUENCE_SLACK = 1 << 20 };

struct tcp {
	__be16 source, destination;
	__be32 sequence, acknowledged;
	u8 offset, flags;
	u16 window, checksum, urgent;
};

// transport_size returns the size of a TCP or UDP header. It reads only that of TCP.
INLINE u32 transport_size(u32 protocol, const struct tcp *tcp)
{
	return protocol == PROTO_TCP ? (tcp->offset >> 4) * 4 : sizeof(struct udp);
}

// A retransmitted SYN can leave both backends half-open, and the client has answered only one of them.
INLINE bool acknowledges(const struct tcp *tcp, u32 first, u32 last)
{
	return tcp->flags & TCP_ACK && bpf_ntohl(tcp->acknowledged) - first <= last - first;
}

INLINE bool has_valid_cookie(struct __sk_buff *skb, const struct visit *v, struct bpf_sock *listener, struct tcp *tcp)
{
	// An IPv4 header and its TCP header are this long too.
	const u32 size = sizeof(struct ip6);
	void *ip = inner_header(skb, v);

	return !v->is_error && ip + size <= END(skb) && !bpf_tcp_check_syncookie(listener, ip, size, (void *)tcp, sizeof(*tcp));
}

// The client may have used a closed socket's port again, for a connection to another backend. The old connection has
// had all its data acknowledged, so its segments acknowledge exactly that. Only a reset acknowledges nothing.
INLINE bool closed_socket_takes(const struct visit *v, struct bpf_sock *sk, const struct tcp *tcp)
{
	// Every kind of socket starts with this part.
	const struct sock_common *closed = (void *)bpf_skc_to_tcp_timewait_sock(sk);

	if (!closed || v->is_error)
		return false;
	const u32 ahead = bpf_ntohl(tcp->sequence) - closed->skc_tw_rcv_nxt;
	if (tcp->flags & TCP_RST)
		return ahead == 0;
	return acknowledges(tcp, closed->skc_tw_snd_nxt, closed->skc_tw_snd_nxt) && ahead + SEQUENCE_SLACK <= 2 * SEQUENCE_SLACK;
}

// So may the client of an open socket, if that never heard of the connection's end.
INLINE bool open_socket_takes(struct bpf_sock *sk, const struct tcp *tcp)
{
	const u32 type = bpf_core_type_id_kernel(struct tcp_sock);
	const struct tcp_sock *full = bpf_rdonly_cast ? bpf_rdonly_cast(sk, type) : bpf_skc_to_tcp_sock(sk);

	return !full || likely(acknowledges(tcp, full->snd_una - SEQUENCE_SLACK, full->snd_nxt + SEQUENCE_SLACK)) ||
	       (tcp->flags & (TCP_SYN | TCP_ACK)) != TCP_ACK;
}

INLINE bool tcp_socket_takes(struct __sk_buff *skb, const struct visit *v, struct bpf_sock *sk, struct tcp *tcp)
{
	if (v->needs_listener)
		return true;
	if (likely(sk->state == BPF_TCP_ESTABLISHED))
		return open_socket_takes(sk, tcp);
	// A SYN that is sent again must reach the socket that the first one made. Any other live socket has to see a SYN
	// too, and be reset by the client, or it would hide the new connection.
	if (v->moves_syn)
		return sk->state != BPF_TCP_LISTEN && sk->state != BPF_TCP_TIME_WAIT;
	switch (sk->state) {
	case BPF_TCP_TIME_WAIT: // also FIN_WAIT2, once the process has closed the socket
		return closed_socket_takes(v, sk, tcp);
	case BPF_TCP_LISTEN:
		return has_valid_cookie(skb, v, sk, tcp);
	case BPF_TCP_NEW_SYN_RECV: {
		const struct tcp_request_sock *request = bpf_skc_to_tcp_request_sock(sk);
		return request && acknowledges(tcp, request->snt_isn + 1, request->snt_isn + 1);
	}
	case BPF_TCP_SYN_RECV: { // Fast Open, which may have sent data already
		const struct bpf_tcp_sock *full = bpf_tcp_sock(sk);
		return full && acknowledges(tcp, full->snd_una, full->snd_nxt);
	}
	default:
		return open_socket_takes(sk, tcp);
	}
}

INLINE bool has_socket(struct __sk_buff *skb, struct visit *v, struct bpf_sock_tuple *tuple, u32 size, struct tcp *tcp)
{
	struct bpf_sock *sk;
	bool held;

	if (v->flow.protocol == PROTO_TCP) {
		// Unlike bpf_sk_lookup_tcp, this finds half-open and TIME_WAIT sockets.
		if (!(sk = bpf_skc_lookup_tcp(skb, tuple, size, BPF_F_CURRENT_NETNS, 0)))
			return false;
		v->visible = true;
		held = tcp_socket_takes(skb, v, sk, tcp);
	} else {
		if (!(sk = bpf_sk_lookup_udp(skb, tuple, size, BPF_F_CURRENT_NETNS, 0)))
			return false;
		held = sk->state == BPF_TCP_ESTABLISHED;
	}
	bpf_sk_release(sk);
	return held;
}

INLINE bool is_translated(struct __sk_buff *skb, const struct visit *v, struct bpf_sock_tuple *tuple, u32 size, struct tcp *tcp)
{
	struct bpf_ct_opts options = { .netns_id = BPF_F_CURRENT_NETNS, .l4proto = v->flow.protocol };
	struct nf_conn *ct = bpf_skb_ct_lookup(skb, tuple, size, &options, sizeof(options));

	if (!ct)
		return false;
	bool held = options.dir == CT_ORIGINAL && ct->status & CT_DNAT;
	if (held && v->flow.protocol == PROTO_TCP) {
		const u8 state = ct->proto.tcp.state;
		const u32 sent = ct->proto.tcp.seen[CT_REPLY].td_end;

		if (v->moves_syn)
			held = state != CT_TIME_WAIT && state != CT_CLOSE;
		else if (state == CT_SYN_RECV)
			held = acknowledges(tcp, sent, sent);
		else
			held = state != CT_SYN_SENT && state != CT_TIME_WAIT && state != CT_CLOSE;
	}
	bpf_ct_release(ct);
	return held;
}

INLINE bool holds_tuple(struct __sk_buff *skb, struct visit *v, struct bpf_sock_tuple *tuple, u32 size, struct tcp *tcp)
{
	return has_socket(skb, v, tuple, size, tcp) || (has_conntrack && is_translated(skb, v, tuple, size, tcp));
}

// answer_quote makes up the header that would acknowledge the segment that an ICMP error quotes, were it a SYN-ACK.
// Behind an extension header it does not look, and acknowledges nothing.
INLINE void answer_quote(struct __sk_buff *skb, const struct visit *v, struct tcp *tcp)
{
	const u32 quote = v->inner + v->flow.transport + sizeof(struct icmp);
	__be32 sequence;
	u8 start[8];

	if (bpf_skb_load_bytes(skb, quote, start, sizeof(start)) || (v->inner6 && start[__builtin_offsetof(struct ip6, next)] != PROTO_TCP))
		return;
	const u32 ip_size = v->inner6 ? sizeof(struct ip6) : (start[0] & 15) * 4;
	if (bpf_skb_load_bytes(skb, quote + ip_size + __builtin_offsetof(struct tcp, sequence), &sequence, sizeof(sequence)))
		return;
	tcp->flags = TCP_ACK;
	tcp->acknowledged = bpf_htonl(bpf_ntohl(sequence) + 1);
}

// stays returns 1 for a packet that starts a connection on this host, or belongs to one. It sets v->visible if it meets
// a TCP socket, which is most often the listener.
__noinline int stays(struct __sk_buff *skb, struct visit *v)
{
	struct bpf_sock_tuple tuple __attribute__((aligned(8))) = {};
	struct tcp tcp = {};

	if (!v)
		return true;
	const struct flow *flow = &v->flow;
	if (flow->protocol == PROTO_TCP) {
		if (v->is_error)
			answer_quote(skb, v, &tcp);
		else if (bpf_skb_load_bytes(skb, v->inner + flow->transport, &tcp, sizeof(tcp)))
			return true;
		if (tcp.flags & TCP_SYN && !v->moves_syn && !v->needs_listener)
			return true;
	}
	if (v->inner6) {
		address_store(tuple.ipv6.saddr, &flow->client, true);
		address_store(tuple.ipv6.daddr, &flow->vip, true);
		tuple.ipv6.sport = flow->client_port;
		tuple.ipv6.dport = flow->vip_port;
		return holds_tuple(skb, v, &tuple, sizeof(tuple.ipv6), &tcp);
	}
	tuple.ipv4.saddr = flow->client.word[0];
	tuple.ipv4.daddr = flow->vip.word[0];
	tuple.ipv4.sport = flow->client_port;
	tuple.ipv4.dport = flow->vip_port;
	return holds_tuple(skb, v, &tuple, sizeof(tuple.ipv4), &tcp);
}
