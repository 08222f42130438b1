// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Per-CPU counters. A program's drop reasons have the first slots, and internal/image hands out the rest.
#pragma once

#include "base.h"

struct counter {
	u64 packets;
	u64 bytes;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1); // the driver sets it
	__type(key, u32);
	__type(value, struct counter);
} counters SEC(".maps");

INLINE void count(u32 slot, u32 bytes)
{
	struct counter *counter = bpf_map_lookup_elem(&counters, &slot);

	if (likely(counter)) {
		counter->packets++;
		counter->bytes += bytes;
	}
}
