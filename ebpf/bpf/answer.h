// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Answers a balancer's probe in the kernel, so that a busy or restarting agent does not make its host look dead.
#pragma once

#include "path.h"

enum answer_limit { ANSWER_SIZE = 128, MAX_PROBERS = 16384 };

// A probe is an echo request for this host's own address. Its data are these words, a nonce of eight bytes, and room for
// the answer. That starts with a promise: the milliseconds, in two bytes, for which the balancer will use no stand-in for
// this host unless it says so first. A host without this program answers it as any other echo request.
#define QUESTION 0x3f6461656c726961 // "airlead?"
#define ANSWERED 0x216461656c726961 // "airlead!"
enum { PROBE_SIZE = sizeof(struct icmp) + 16 + ANSWER_SIZE };

// answer is what the agent has to say, until a time on the coarse monotonic clock.
struct answer {
	u64 until;
	u8 text[ANSWER_SIZE];
};

// Unlike an array, a hash map replaces a value in one step.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, sizeof(struct answer));
} answers SEC(".maps");

// promises has the time at which each balancer's last promise ends. The driver gives no trust beyond the earliest.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_PROBERS);
	__uint(key_size, sizeof(union address));
	__uint(value_size, 8);
} promises SEC(".maps");

// A probe with no promise is from a balancer that misses this host's answers. The conductor knows of that within this time.
#define MISSED_TIME (5 * SECOND)

// turn_round addresses a frame to its sender, by way of whoever delivered it.
INLINE bool turn_round(struct __sk_buff *skb, const bool v6)
{
	void *frame = FRAME(skb), *ip = frame + ETHER_SIZE;
	struct udp *udp = ip + IP_SIZE(v6);
	union address sender, self;

	if ((void *)(udp + 1) > END(skb))
		return false;
	for (int i = 0; i < 6; i += 2) {
		const u16 part = U16(frame, i);
		U16(frame, i) = U16(frame, i + 6);
		U16(frame, i + 6) = part;
	}
	address_load(&sender, ip_source(ip, v6), v6);
	address_load(&self, ip_destination(ip, v6), v6);
	const u16 length = bpf_ntohs(udp->length);
	if (v6)
		ip6_write(ip, 0, 0, length, PROTO_UDP, &self, &sender);
	else
		ip4_write(ip, 0, sizeof(struct ip4) + length, PROTO_UDP, self.word[0], sender.word[0]);
	*udp = (struct udp){ udp->destination, udp->source, udp->length };
	return true;
}

// answer_probe returns GO_ON for any other packet to this host's own address.
STEP answer_probe(struct __sk_buff *skb, const struct visit *v)
{
	const u32 zero = 0;
	u64 words;
	__be16 promise;

	if (!v || v->flow.protocol != (v->inner6 ? PROTO_ICMP6 : PROTO_ICMP4) || v->flow.length != v->flow.transport + PROBE_SIZE)
		return GO_ON;
	const u32 data = v->inner + v->flow.transport + sizeof(struct icmp);
	if (bpf_skb_load_bytes(skb, data, &words, sizeof(words)) || words != QUESTION ||
	    bpf_skb_load_bytes(skb, data + 16, &promise, sizeof(promise)))
		return GO_ON;
	const u64 until = bpf_ktime_get_coarse_ns() + bpf_ntohs(promise) * (SECOND / 1000);
	const union address balancer = v->flow.client; // Linux 6.1 takes a key only from the stack
	bpf_map_update_elem(&promises, &balancer, &until, BPF_ANY);
	if (!promise)
		doubt_for(MISSED_TIME);

	promise = 0;
	words = ANSWERED;
	const struct answer *answer = bpf_map_lookup_elem(&answers, &zero);
	if (bpf_skb_store_bytes(skb, data, &words, sizeof(words), 0) || bpf_skb_store_bytes(skb, data + 16, &promise, sizeof(promise), 0) ||
	    (answer && bpf_ktime_get_coarse_ns() < answer->until && bpf_skb_store_bytes(skb, data + 16, answer->text, ANSWER_SIZE, 0)) ||
	    !(v->outer6 ? turn_round(skb, true) : turn_round(skb, false)))
		return drop(DROP_REWRITE_FAILED);
	return bpf_redirect(skb->ifindex, 0);
}
