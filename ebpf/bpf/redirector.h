// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the redirector shares with its driver, and what its steps share with each other.
#pragma once

#include "image.h"
#include "parse.h"

enum drop {
	DROP_UNKNOWN_SENDER,
	DROP_MALFORMED,
	DROP_OUTER_FRAGMENT,
	DROP_COALESCED,
	DROP_NO_SERVICE,
	DROP_UNKNOWN_HOP,
	DROP_HOP_UNREACHABLE,
	DROP_HOP_TOO_BIG,
	DROP_REWRITE_FAILED,
	DROP_REASONS,
};

// header starts the image, and the peers follow it. A service's `detail` is the slot that counts its second hops.
struct header {
	u64 key[2];
	u32 vips4, vips6;       // tries of struct service
	u32 senders4, senders6; // tries
	u32 peers4, peers6;     // tries of u32 indexes of peers
	u32 interface;          // where packets that came over lo are delivered, and its address
	u8 mac[6];
	__be16 fou4, fou6, gue;
	u8 padding[8];
};

enum peer_flag {
	PEER_IP6 = 1 << 0,
	PEER_SELF = 1 << 1,
};

// peer is a backend, which may be this host.
struct peer {
	u64 address[2];
	u64 source[2];
	u32 interface; // 0 while there is no route
	u32 flags;
};

// FOU has no header that could say that a packet has had its second hop, and one more byte might not fit the MTU. So
// the outer source port says it: balancers use none below 1024. The low byte is kept, for ECMP and RSS.
enum source_port {
	PORT_KEEP = 0x200,   // keep this packet
	PORT_RETURN = 0x300, // keep it if you hold its flow, or else send it back
};

// visit is what is known of a tunnel packet.
struct visit {
	struct flow flow;
	union address hop;
	u32 inner;   // the offset of the client's packet in the frame
	u32 payload; // the bytes from there to the end of the tunnel packet
	u32 counter, hop_counter;
	u16 source_port;
	u16 hop_mark; // for FOU, the enum source_port to send it on with
	bool outer6, inner6, hop6;
	bool has_hop;
	bool is_gue, is_error, is_probe;
	bool congested;
};

// Each step is a global function, which the verifier checks once instead of once for each way of reaching it.
// It returns a TC action, or GO_ON.
#define STEP __noinline int
#define GO_ON 256
