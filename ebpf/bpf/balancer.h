// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the balancer shares with its driver.
#pragma once

#include "image.h"

enum drop {
	DROP_MALFORMED,
	DROP_NO_SERVICE,
	DROP_FRAGMENT,
	DROP_CLIENT,
	DROP_NO_BACKEND,
	DROP_UNREACHABLE,
	DROP_TOO_BIG,
	DROP_TOO_BIG_UNANSWERED,
	DROP_NO_HEADROOM,
	DROP_FILTER,
	DROP_REASONS,
};

// The verifier removes the code of a feature that is off.
enum feature {
	FEATURE_VIP4 = 1 << 0,
	FEATURE_VIP6 = 1 << 1,
	FEATURE_BACKEND6 = 1 << 2,
	FEATURE_VLAN = 1 << 3,
	FEATURE_CLIENTS = 1 << 4,
	FEATURE_SESSION = 1 << 5,
	FEATURE_QUIC = 1 << 6,
};

enum limit {
	MAX_SESSION_LENGTH = 16,
	TOO_BIG_QUOTE = 128, // bytes of a packet that its "too big" reply quotes
};

// header starts the image, and the backends follow it.
struct header {
	u64 key[2];
	u32 vips4, vips6; // tries of struct service
	__be16 fou4, fou6, gue;
	u8 padding[34];
};

enum backend_flag {
	BACKEND_IP6 = 1 << 0,
	BACKEND_LOCAL = 1 << 1,
};

struct backend {
	u64 address[2];
	u64 source[2];
	u8 macs[12];   // destination and source
	u32 vlan;      // the whole tag as on the wire, or 0
	u32 interface; // 0 for the one that the packet came by
	u32 mtu;       // 0 while the backend is unreachable
	u32 counter;
	u32 flags;
};

// detail holds what few services need.
struct detail {
	u32 clients4, clients6; // tries
	u32 server_ids;         // a trie of 4-byte keys to u32 indexes of backends
	u16 session_offset;
	u16 session_length;
};

volatile const u32 features;

#define HAS(feature) (features & FEATURE_##feature)
