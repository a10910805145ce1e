#pragma once

#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
    uint16_t bits;
    __nv_bfloat16() = default;
    // To nearest, ties away from zero.
    explicit __nv_bfloat16(float value) : bits((std::bit_cast<uint32_t>(value) + 0x8000) >> 16) {}
    explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};
