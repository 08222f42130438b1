// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the drop filter shares with its caller.
#pragma once

#include "base.h"

enum filter_verdict {
	FILTER_KEEP,
	FILTER_DROP,
	// The transport header is cut short or behind too many others, so the packet could slip past the rules.
	FILTER_UNREADABLE,
};

// filter_judge returns the verdict on a packet whose IP header, of a version, is at offset.
int filter_judge(struct xdp_md *ctx, u32 offset, u32 version);
