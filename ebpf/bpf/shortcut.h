// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A holder that is asked in vain costs two trips, so the first hop remembers how far along the path each flow has gone.
// That is only a guess: a packet that comes back from its shortcut takes the whole path.
#pragma once

#include "redirector.h"

enum { MAX_SHORTCUTS = 32768 };

// ASKED_SHORTCUT stands in a cursor for the number of holders asked, and is more than any path has.
enum { ASKED_SHORTCUT = CURSOR_MASK >> GENERATION_BITS };

struct shortcut_key {
	union address client;
	__be16 client_port, vip_port;
	u32 protocol;
};

// shortcut is the last member that a flow was sent to after another had sent it back.
struct shortcut {
	u32 member;
	u32 generation, place; // of the path in which that was
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_SHORTCUTS);
	__uint(key_size, sizeof(struct shortcut_key));
	__uint(value_size, sizeof(struct shortcut));
} shortcuts SEC(".maps");

INLINE struct shortcut_key shortcut_key_of(const struct visit *v)
{
	return (struct shortcut_key){ v->flow.client, v->flow.client_port, v->flow.vip_port, v->flow.protocol };
}

// shortcut_find returns the member to ask first, or NO_BACKEND.
__noinline u32 shortcut_find(const struct visit *v)
{
	if (!v)
		return NO_BACKEND;
	const struct shortcut_key key = shortcut_key_of(v);
	const struct shortcut *known = bpf_map_lookup_elem(&shortcuts, &key);

	return known ? known->member : NO_BACKEND;
}

// shortcut_note records where a packet that has come back goes next. NO_BACKEND forgets the flow.
__noinline int shortcut_note(const struct visit *v, u32 member, u32 place)
{
	if (!v)
		return 0;
	const struct shortcut_key key = shortcut_key_of(v);
	const struct shortcut next = { member, v->generation, place }, *known = bpf_map_lookup_elem(&shortcuts, &key);

	if (member == NO_BACKEND)
		return known && bpf_map_delete_elem(&shortcuts, &key);
	// Packets of a burst are at different places, and those that lag must not undo what the first has found.
	if (known && known->generation == next.generation && known->place >= place)
		return 0;
	return bpf_map_update_elem(&shortcuts, &key, &next, BPF_ANY);
}
