// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The drop filter with no balancer around it, for tests.

#include "filter.h"

// filter_alone returns the verdict on any untagged frame.
SEC("xdp")
int filter_alone(struct xdp_md *ctx)
{
	u8 *ether = frame_at(ctx, 0, ETHER_SIZE, ETHER_SIZE);

	return ether ? filter_judge(ctx, ETHER_SIZE, U16(ether, 12) == bpf_htons(ETHER_IP4) ? 4 : 6) : FILTER_KEEP;
}

char program_license[] SEC("license") = "Dual BSD/GPL";
