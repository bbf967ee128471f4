// A vector of floats, and its loads and stores from each element type.
//
// Files in this folder are compiled with flags that the processor may lack. They keep to an unnamed
// namespace and use no library templates, so the linker cannot share their code with other files.
#pragma once

#include <cstdint>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ACCEL_INLINE inline __attribute__((always_inline))
#define ACCEL_UNROLL _Pragma("GCC unroll 16")

namespace accel {
namespace {

constexpr int kLanes = ACCEL_LANES;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef float Four __attribute__((vector_size(16)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

ACCEL_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
ACCEL_INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
ACCEL_INLINE int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
ACCEL_INLINE Vec splat(float x) { return x - Vec{}; }
ACCEL_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class V>
ACCEL_INLINE V read(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
ACCEL_INLINE void write(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

ACCEL_INLINE Bits zero_extend(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
#elif defined(__AVX2__) && ACCEL_LANES == 8
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Shorts>(from), Bits);
#endif
}

ACCEL_INLINE Vec load(const float* from) { return read<Vec>(from); }
ACCEL_INLINE Vec load(const BFloat16* from) { return (Vec)(zero_extend(from) << 16); }

ACCEL_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__) && ACCEL_LANES == 8
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  // Multiplying moves the exponent's bias, and normalises subnormals on the way.
  const Bits half = zero_extend(from), magnitude = (half & 0x7fff) << 13;
  const Bits finite = (Bits)((Vec)magnitude * 0x1p112f);
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half >> 15 << 31));
#endif
}

// Stores round to nearest, ties to even, as torch does.
ACCEL_INLINE void store(float* to, Vec v) { write(to, v); }

ACCEL_INLINE void store(BFloat16* to, Vec v) {
  const Bits bits = (Bits)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Shorts));
}

ACCEL_INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && ACCEL_LANES == 8
  write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits magnitude = (Bits)v & 0x7fffffff;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  Bits half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? Bits{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : half;
  write(to, __builtin_convertvector(half | ((Bits)v >> 31 << 15), Shorts));
#endif
}

// For a row's end: touch only the `left` elements that exist. Missing lanes load as zero.
template <class T>
ACCEL_INLINE Vec load(const T* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  T part[kLanes] = {};
  __builtin_memcpy(part, from, left * sizeof(T));
  return load(part);
}

template <class T>
ACCEL_INLINE void store(T* to, Vec v, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, v);
  T part[kLanes];
  store(part, v);
  __builtin_memcpy(to, part, left * sizeof(T));
}

template <class T>
ACCEL_INLINE Vec round_to(Vec v) {
  T narrow[kLanes];
  store(narrow, v);
  return load(narrow);
}

ACCEL_INLINE Four fold(Vec v) {
  Four four = {v[0], v[1], v[2], v[3]};
  ACCEL_UNROLL
  for (int i = 4; i < kLanes; i += 4) four += Four{v[i], v[i + 1], v[i + 2], v[i + 3]};
  return four;
}

ACCEL_INLINE float sum(Vec v) {
  const Four four = fold(v);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// The sums of four vectors, for less than four times the work of one.
ACCEL_INLINE Four sums(Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX512F__)
  const Vec ab = _mm512_maskz_unpacklo_ps(0xffff, a, b) + _mm512_maskz_unpackhi_ps(0xffff, a, b);
  const Vec cd = _mm512_maskz_unpacklo_ps(0xffff, c, d) + _mm512_maskz_unpackhi_ps(0xffff, c, d);
  return fold(_mm512_maskz_shuffle_ps(0xffff, ab, cd, 0x44) +
              _mm512_maskz_shuffle_ps(0xffff, ab, cd, 0xee));
#elif defined(__AVX2__) && ACCEL_LANES == 8
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  return fold(_mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee));
#else
  const Four p = fold(a), q = fold(b), r = fold(c), s = fold(d);
  const Four pq = Four{p[0], q[0], p[1], q[1]} + Four{p[2], q[2], p[3], q[3]};
  const Four rs = Four{r[0], s[0], r[1], s[1]} + Four{r[2], s[2], r[3], s[3]};
  return Four{pq[0], pq[1], rs[0], rs[1]} + Four{pq[2], pq[3], rs[2], rs[3]};
#endif
}

ACCEL_INLINE float largest(Vec v) {
  float best = v[0];
  ACCEL_UNROLL
  for (int i = 1; i < kLanes; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// e^x as 2^n * e^r with |r| <= ln(2) / 2, good to about 2e-7. Exactly zero below -87.
ACCEL_INLINE Vec exp(Vec x) {
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = clamped * 1.44269504f + 0x1.8p23f;  // leaves n in the low bits
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return x < -87.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

}  // namespace
}  // namespace accel
