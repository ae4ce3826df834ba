/* float4 and its kin, with the alignments that a GPU insists on. */
#ifndef FERRULE_SIMULATED_VECTOR_TYPES_CUH
#define FERRULE_SIMULATED_VECTOR_TYPES_CUH

#include "cuda_runtime_api.h"

#define FR_SIM_VECTORS(name, type)                                                                           \
    struct alignas(2 * sizeof(type)) name##2 {                                                               \
        type x, y;                                                                                           \
    };                                                                                                       \
    struct alignas(sizeof(type) < 8 ? 4 * sizeof(type) : 16) name##4 {                                       \
        type x, y, z, w;                                                                                     \
    };                                                                                                       \
    inline name##2 make_##name##2(type x, type y) { return {x, y}; }                                         \
    inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }

FR_SIM_VECTORS(char, signed char)
FR_SIM_VECTORS(uchar, unsigned char)
FR_SIM_VECTORS(short, short)
FR_SIM_VECTORS(ushort, unsigned short)
FR_SIM_VECTORS(int, int)
FR_SIM_VECTORS(uint, unsigned)
FR_SIM_VECTORS(longlong, long long)
FR_SIM_VECTORS(ulonglong, unsigned long long)
FR_SIM_VECTORS(float, float)
FR_SIM_VECTORS(double, double)

struct int3 {
    int x, y, z;
};
struct float3 {
    float x, y, z;
};
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1) : x(across), y(down), z(deep) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

#endif
