// What every generated kernel starts with. NVRTC comes without headers, so none is included.
//
// One thread block computes one row. A vector is 8 neighbouring columns. Thread t holds the vectors t, t + THREADS and
// so on, which are its chunks. So a warp holds 256 neighbouring columns: one ConvRot group, or two heads of 128.

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define CHUNKS(width) ((width / 8 + THREADS - 1) / THREADS)
#define EACH_CHUNK(width) UNROLLED for (int c = 0; c < CHUNKS(width); c++)
#define EACH_LANE UNROLLED for (int j = 0; j < 8; j++)
#define EACH(width) EACH_CHUNK(width) EACH_LANE
#define VECTOR (c * THREADS + threadIdx.x)
#define IS_WITHIN(width) ((c + 1) * THREADS <= width / 8 || VECTOR < width / 8)
#define EXCHANGE(x, lanes) __shfl_xor_sync(~0u, x, lanes)

// A tensor as a kernel is given it. The strides count elements.
struct Operand {
  void* data;
  unsigned x, y, z;  // From row to row, along the axes of the grid
  int outer;         // Within a row, as from head to head
};
template <int COUNT> struct Operands { Operand at[COUNT]; };

template <class T> INLINE T* row_of(const Operand& operand) {
  typedef unsigned long long wide;
  return (T*)operand.data + ((wide)blockIdx.x * operand.x + (wide)blockIdx.y * operand.y + (wide)blockIdx.z * operand.z);
}

// Conversions. Each `pack` rounds to the nearest even value, and puts its first argument in the low bits.

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };
struct float8_e4m3fn { unsigned char bits; };
struct int8 { signed char bits; };
typedef float float32;

#ifdef __CUDA_ARCH__
INLINE float from_half(unsigned short bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE unsigned short to_half(float x) { unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif

#if __CUDA_ARCH__ >= 800
INLINE unsigned pack_bfloat16(float a, float b) { unsigned bits; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(b), "f"(a)); return bits; }
INLINE unsigned pack_float16(float a, float b) { unsigned bits; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(b), "f"(a)); return bits; }
INLINE float maximum(float a, float b) { float x; asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
INLINE float minimum(float a, float b) { float x; asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
#else
INLINE unsigned to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE unsigned pack_bfloat16(float a, float b) { return to_bfloat16(a) | to_bfloat16(b) << 16; }
INLINE unsigned pack_float16(float a, float b) { return to_half(a) | (unsigned)to_half(b) << 16; }
INLINE float maximum(float a, float b) { return a != a || a > b ? a : b; }
INLINE float minimum(float a, float b) { return a != a || a < b ? a : b; }
#endif

#if __CUDA_ARCH__ >= 890
INLINE unsigned pack_float8(float a, float b) { unsigned short bits; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(b), "f"(a)); return bits; }
#else
INLINE unsigned to_float8(float x) {
  float size = minimum(fabsf(x), 448.f);
  unsigned bits = __float_as_uint(size), sign = __float_as_uint(x) >> 24 & 0x80;
  if (size < 0.015625f) return sign | (unsigned)rintf(size * 512);  // Subnormal
  return x != x ? 0x7f : sign | (bits + 0x7ffff + (bits >> 20 & 1) - (120u << 23)) >> 20;
}
INLINE unsigned pack_float8(float a, float b) { return to_float8(a) | to_float8(b) << 8; }
#endif

// Adding 1.5 * 2^23 rounds a number into the low byte. The instruction for that is four times as slow.
INLINE unsigned pack_int8(float a, float b) {
  return __byte_perm(__float_as_uint(__fadd_rn(a, 12582912.f)), __float_as_uint(__fadd_rn(b, 12582912.f)), 0x40);
}

INLINE float to_float(float32 x) { return x; }
INLINE float to_float(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float to_float(float16 x) { return from_half(x.bits); }
INLINE float round_to_bfloat16(float x) { return __uint_as_float(pack_bfloat16(0, x)); }
INLINE float round_to_float16(float x) { return from_half(to_half(x)); }

// Loads and stores. A pack is as many elements as one instruction moves.

INLINE float unpack(float32, const unsigned* words, int i) { return __uint_as_float(words[i]); }
INLINE float unpack(bfloat16, const unsigned* words, int i) { return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16); }
INLINE float unpack(float16, const unsigned* words, int i) { return from_half(words[i / 2] >> i % 2 * 16); }

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Pack {
  unsigned words[sizeof(T) * COUNT / 4];
  INLINE float operator[](int i) const { return unpack(T(), words, i); }
};
template <class T> struct Pack<T, 1> {
  T value;
  INLINE float operator[](int) const { return to_float(value); }
};

template <class T, int COUNT, int PACKS> INLINE void load(Pack<T, COUNT> (&packs)[PACKS], const T* from) {
  UNROLLED for (int i = 0; i < PACKS; i++) packs[i] = ((const Pack<T, COUNT>*)from)[i];
}

INLINE void store(float32* to, const float* v) {
  UNROLLED for (int i = 0; i < 8; i += 4) {
    *(Pack<float32, 4>*)(to + i) = {{__float_as_uint(v[i]), __float_as_uint(v[i + 1]), __float_as_uint(v[i + 2]), __float_as_uint(v[i + 3])}};
  }
}
#define STORE_16_BITS(T, pack) INLINE void store(T* to, const float* v) { \
  *(Pack<T, 8>*)to = {{pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}}; }
#define STORE_8_BITS(T, pack) INLINE void store(T* to, const float* v) { \
  *(Pack<T, 8>*)to = {{__byte_perm(pack(v[0], v[1]), pack(v[2], v[3]), 0x5410), __byte_perm(pack(v[4], v[5]), pack(v[6], v[7]), 0x5410)}}; }
STORE_16_BITS(bfloat16, pack_bfloat16)
STORE_16_BITS(float16, pack_float16)
STORE_8_BITS(float8_e4m3fn, pack_float8)
STORE_8_BITS(int8, pack_int8)

INLINE void store_one(float32* to, float x) { *to = x; }
INLINE void store_one(bfloat16* to, float x) { to->bits = pack_bfloat16(x, 0); }
INLINE void store_one(float16* to, float x) { to->bits = to_half(x); }
INLINE void store_one(float8_e4m3fn* to, float x) { to->bits = pack_float8(x, 0); }
INLINE void store_one(int8* to, float x) { to->bits = pack_int8(x, 0); }

// Arithmetic

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

struct Sum {
  static INLINE float start() { return 0; }
  static INLINE float join(float a, float b) { return a + b; }
};
struct Max {
  static INLINE float start() { return __uint_as_float(0xff800000); }
  static INLINE float join(float a, float b) { return maximum(a, b); }
};

template <class Reduction, int LANES> INLINE float across_threads(float x) {
  UNROLLED for (int lanes = LANES / 2; lanes; lanes /= 2) x = Reduction::join(x, EXCHANGE(x, lanes));
  return x;
}

// Each use needs a `shared` of its own, with a place for every warp.
template <class Reduction> INLINE float across_row(float x, float* shared) {
  x = across_threads<Reduction, 32>(x);
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = x;
  __syncthreads();
  x = shared[0];
  UNROLLED for (int warp = 1; warp < THREADS / 32; warp++) x = Reduction::join(x, shared[warp]);
  return x;
}

// ConvRot's rotation of 256 columns. It is y[i] = sum(x) / 2 - x[3 - i], applied to each base-4 digit of the column.
// The first digit lies within a thread, the second spans two threads, and the others span four.
INLINE void rotate256(float* v) {
  float own[8], other[8];
  EACH_LANE own[j] = .5f * ((v[j & 4] + v[(j & 4) + 1]) + (v[(j & 4) + 2] + v[(j & 4) + 3])) - v[j ^ 3];
  EACH_LANE other[j] = EXCHANGE(own[j ^ 4], 1);
  EACH_LANE v[j] = .5f * ((own[j & 3] + own[j | 4]) + (other[j & 3] + other[j | 4])) - other[j];
  UNROLLED for (int near = 2; near <= 8; near *= 4) EACH_LANE {
    float opposite = EXCHANGE(v[j], 3 * near), pair = v[j] + opposite;
    v[j] = .5f * (pair + EXCHANGE(pair, near)) - opposite;
  }
}
