// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Types and macros that every program uses. The programs are built for little-endian machines only.
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;

#define INLINE static __always_inline
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

// OPAQUE hides a value's history from the compiler, which would otherwise drop or move a bound that the verifier needs.
#define OPAQUE(x) asm volatile("" : "+r"(x))

// EXPORT keeps a type in the object's BTF, from which bpf2go writes its Go twin.
#define EXPORT(kind, name) const kind name *export_##name __attribute__((unused))

// These access memory in one instruction, where the compiler would go byte by byte for want of known alignment.
#define U16(p, offset) (*(u16 *)((u8 *)(p) + (offset)))
#define U32(p, offset) (*(u32 *)((u8 *)(p) + (offset)))
#define U64(p, offset) (*(u64 *)((u8 *)(p) + (offset)))

// address is in network order. An IPv4 address is the first word, and the rest are zero.
union address {
	u32 word[4];
	u64 half[2];
};

INLINE void address_load(union address *to, const void *from, bool v6)
{
	to->half[0] = v6 ? U64(from, 0) : U32(from, 0);
	to->half[1] = v6 ? U64(from, 8) : 0;
}

INLINE void address_store(void *to, const union address *from, bool v6)
{
	if (v6) {
		U64(to, 0) = from->half[0];
		U64(to, 8) = from->half[1];
	} else {
		U32(to, 0) = from->half[0];
	}
}

INLINE bool address_equal(const union address *a, const union address *b)
{
	return !((a->half[0] ^ b->half[0]) | (a->half[1] ^ b->half[1]));
}
