// The random numbers of `Key`, bit for bit.
#pragma once

#include "common.cuh"

FN u64 random_bits(u64 key, u64 index) {
    u64 z = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return z ^ (z >> 31);
}

FN float uniform(u64 key, u64 index) { return (u32)(random_bits(key, index) >> 40) * 0x1p-24f; }
