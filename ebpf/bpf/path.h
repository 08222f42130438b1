// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Where does a packet go if its connection is not on this host? The first hop alone decides that, from one image.
#pragma once

#include "holds.h"
#include "shortcut.h"
#include "siphash.h"

// trusted_until is the time, on the coarse monotonic clock, until which the image is known to be the newest.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, 4);
	__uint(value_size, 8);
} trusted_until SEC(".maps");

enum { MAX_PATH = MAX_TABLES * MAX_COLUMNS };

// rows has the offset of a flow's row in each table.
struct rows {
	u32 offsets[MAX_TABLES];
};

// path is the members to ask, in order.
struct path {
	u32 members[MAX_PATH];
	u32 length;
};

// same_image returns the image in which v->holders is an offset, or NULL if that is gone.
INLINE const struct header *same_image(const struct visit *v)
{
	const struct header *image = image_get();

	return image && image->generation == v->generation ? image : NULL;
}

INLINE bool is_trusted(void)
{
	u32 zero = 0;
	const u64 *until = bpf_map_lookup_elem(&trusted_until, &zero);

	return until && bpf_ktime_get_coarse_ns() < *until;
}

INLINE u32 bucket_of(const struct visit *v, u32 flags, const u64 key[2], u32 bucket_mask)
{
	const __be16 port = flags & SERVICE_HASH_SOURCE ? 0 : v->flow.client_port;

	if (flags & SERVICE_ADAPTIVE)
		return keyed_hash(key, &v->flow.client, port, v->inner6) & bucket_mask;
	return maglev_bucket(maglev_hash(&v->flow.client, port, v->inner6));
}

// find_other takes the second hop of a FOU packet from a table with two slots: the slot that is not this host.
// Where neither is, the sender's table is older or newer than ours, and the current backend is the best guess.
INLINE void find_other(const struct header *image, const struct service *service, struct visit *v)
{
	const u32 slots = service_slots(image, service, bucket_of(v, service->flags, image->key, service->bucket_mask));
	u32 index = slots & 0xffff;

	if (index == NO_BACKEND || peer_at(image, index)->flags & PEER_SELF)
		index = slots >> 16;
	// A UDP flow shows no start. If the other backend does not hold it either, it is new, and belongs here.
	if (index != NO_BACKEND)
		set_hop(v, peer_at(image, index), v->flow.protocol == PROTO_UDP ? REQUEST_RETURN : REQUEST_KEEP);
}

// Like the steps, the functions that hash or loop are global. Inlined, they overwhelm the verifier of Linux 6.1.
__noinline u32 holder_bucket(const struct holder_table *table, const struct visit *v)
{
	return table && v ? bucket_of(v, table->flags, table->key, table->bucket_mask) : 0;
}

__noinline int path_has(const struct path *path, u32 member)
{
#pragma nounroll
	for (u32 i = 0; path && i < MAX_PATH && i < path->length; i++)
		if (path->members[i] == member)
			return true;
	return false;
}

// path_add puts a member after all those whose flags are no higher.
__noinline int path_add(struct path *path, u32 member)
{
	if (!path)
		return 0;
	u64 place = path->length++;
#pragma nounroll
	for (; place > 0; place--) {
		u64 before = place - 1;
		OPAQUE(before);
		if (place >= MAX_PATH || before >= MAX_PATH - 1 || path->members[before] >> 16 <= member >> 16)
			break;
		path->members[before + 1] = path->members[before];
	}
	OPAQUE(place);
	if (place < MAX_PATH)
		path->members[place] = member;
	return 0;
}

// row_of returns the offset of the flow's row.
INLINE u32 row_of(const void *image, const struct holder_table *table, const struct visit *v)
{
	const u32 bit = holder_bucket(table, v) * table->code_bits;
	const u32 codes = *(u32 *)image_at(image, table->codes + bit / 8) >> bit % 8;

	return table->rows + 2 * table->width * (codes & ((1 << table->code_bits) - 1));
}

// member_at returns the member in a column of a row, or NO_BACKEND.
INLINE u32 member_at(const void *image, const struct holders *holders, u32 row, u32 column)
{
	const u32 index = *(u16 *)image_at(image, row + 2 * column);

	return index == NO_BACKEND ? NO_BACKEND : *(u32 *)image_at(image, holders->members + 4 * index);
}

INLINE bool is_other(u32 member)
{
	return member != NO_BACKEND && !(member & MEMBER_SELF);
}

// ask_next sets the hop to the holder that comes next in the path that the rows make, if one is left.
STEP ask_next(struct visit *v, const struct rows *rows)
{
	if (!v || !rows)
		return TC_ACT_SHOT;
	const struct header *image = same_image(v);
	if (!image)
		return SWAPPED;
	const struct holders *holders = image_at(image, v->holders);
	// A stock backend would keep a new UDP flow too.
	const u32 left_out = MEMBER_SELF | (v->flow.protocol == PROTO_UDP ? MEMBER_STOCK : 0);
	struct path path = {};

#pragma unroll
	for (u32 t = 0; t < MAX_TABLES; t++) {
#pragma nounroll
		for (u32 column = 0; column < MAX_COLUMNS && column < holders->tables[t].width; column++) {
			const u32 member = member_at(image, holders, rows->offsets[t], column);
			if (member != NO_BACKEND && !(member & left_out) && !path_has(&path, member))
				path_add(&path, member);
		}
	}

	const bool returned = v->request == REQUEST_NEXT;
	u64 asked = returned ? v->cursor >> GENERATION_BITS : 0;
	u32 next = NO_BACKEND;

	if (asked == ASKED_SHORTCUT)
		asked = 0;
	OPAQUE(asked);
	if (asked < MAX_PATH && asked < path.length)
		next = path.members[asked];
	asked++;
	if (returned) {
		// A stock backend keeps whatever it gets, so no guess may lead there.
		shortcut_note(v, next & MEMBER_STOCK ? NO_BACKEND : next, asked);
	} else if (path.length > 1) {
		const u32 guess = shortcut_find(v);
		if (guess != NO_BACKEND && guess != next && path_has(&path, guess)) {
			next = guess;
			asked = ASKED_SHORTCUT;
		}
	}
	if (next == NO_BACKEND)
		return GO_ON;
	set_hop(v, peer_at(image, (u16)next), next & MEMBER_STOCK ? REQUEST_KEEP : REQUEST_ASK);
	v->hop_cursor = asked << GENERATION_BITS | (v->generation & GENERATION_MASK);
	v->missed_here = returned;
	return GO_ON;
}

// find_rows sets the flow's row in each table, and returns whether any of them may name another backend.
INLINE bool find_rows(const void *image, const struct holders *holders, const struct visit *v, struct rows *rows)
{
	bool shared = false;

#pragma unroll
	for (u32 t = 0; t < MAX_TABLES; t++) {
		if (t && t >= holders->table_count)
			break;
		const struct holder_table *table = &holders->tables[t];
		const u32 row = row_of(image, table, v);
		rows->offsets[t] = row;
		shared |= is_other(member_at(image, holders, row, 0));
		shared |= table->width > 1 && *(u16 *)image_at(image, row + 2) != NO_BACKEND;
	}
	return shared;
}

INLINE u8 tcp_flags(struct __sk_buff *skb, const struct visit *v)
{
	u8 flags = 0;

	if (v->flow.protocol == PROTO_TCP && !v->is_error)
		bpf_skb_load_bytes(skb, v->inner + v->flow.transport + __builtin_offsetof(struct tcp, flags), &flags, sizeof(flags));
	return flags;
}

// find_holder plans the next move of a packet that comes from a balancer, or back from a holder.
STEP find_holder(struct __sk_buff *skb, struct visit *v)
{
	if (!v)
		return TC_ACT_SHOT;
	const struct header *image = same_image(v);
	if (!image)
		return SWAPPED;
	const struct holders *holders = image_at(image, v->holders);
	struct rows rows = {};
	const bool shared = find_rows(image, holders, v, &rows), trusted = is_trusted();
	const u32 current = member_at(image, holders, rows.offsets[0], 0);
	// If this host is sure, then no backend outside the path holds the connection.
	const bool sure = trusted && !(holders->flags & HOLDERS_LEARNING) && current & MEMBER_SELF;

	if (likely(sure && !shared))
		return GO_ON;
	const u8 flags = tcp_flags(skb, v);
	const bool is_udp = v->flow.protocol == PROTO_UDP;
	if (shared && !(flags & TCP_SYN)) {
		const int action = ask_next(v, &rows);
		if (action != GO_ON || v->has_hop)
			return action;
	}
	if (v->is_error)
		return GO_ON;
	if (is_udp || flags & TCP_SYN) {
		// The connection is new. A host whose tables may be old takes the balancer's word that it belongs here.
		if (is_other(current) && (trusted || holders->flags & HOLDERS_RETIRED)) {
			set_hop(v, peer_at(image, (u16)current), REQUEST_KEEP);
			v->moves_syn = !is_udp;
		}
	} else if (!sure && !(flags & TCP_RST)) {
		v->needs_claim = true;
		v->visible = has_conntrack && holders->flags & HOLDERS_TRANSLATED;
	}
	return GO_ON;
}

// find_hop is for packets whose sender has not said where they go next. It leaves lists of holders to find_holder.
INLINE int find_hop(const struct header *image, const struct service *service, struct visit *v)
{
	const bool has_holders = service->flags & SERVICE_NO_TABLE && service->table;

	// The cursor counts along another path than this image has, so going on could leave a holder out.
	if (unlikely(v->request == REQUEST_NEXT) && (!has_holders || (v->cursor ^ image->generation) & GENERATION_MASK))
		return drop(DROP_HOP_STALE);
	if (has_holders) {
		v->holders = service->table;
		v->generation = image->generation;
	} else if (service->flags & SERVICE_TWO_SLOTS && !v->is_gue) {
		find_other(image, service, v);
	}
	return GO_ON;
}
