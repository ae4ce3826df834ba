/* The vector types and shuffles for a tier that has set FR_LANES_LOG2. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_TYPES_H
#define FERRULE_VEC_TYPES_H

#define FR_LANES (1 << FR_LANES_LOG2)
#define FR_DOUBLE_LANES (1 << (FR_LANES_LOG2 - 1))

typedef float fr_vf __attribute__((vector_size(4 * FR_LANES)));
typedef double fr_vd __attribute__((vector_size(4 * FR_LANES)));
typedef int32_t fr_vi __attribute__((vector_size(4 * FR_LANES)));
typedef uint32_t fr_vu __attribute__((vector_size(4 * FR_LANES)));
typedef uint64_t fr_vwide __attribute__((vector_size(4 * FR_LANES)));

#define FR_FOUR_LANES(X, first) X((first)), X((first) + 1), X((first) + 2), X((first) + 3)
#if FR_LANES == 4
#define FR_EACH_LANE(X) FR_FOUR_LANES(X, 0)
#elif FR_LANES == 8
#define FR_EACH_LANE(X) FR_FOUR_LANES(X, 0), FR_FOUR_LANES(X, 4)
#else
#define FR_EACH_LANE(X) FR_FOUR_LANES(X, 0), FR_FOUR_LANES(X, 4), FR_FOUR_LANES(X, 8), FR_FOUR_LANES(X, 12)
#endif

/* Where lane i of a shuffle comes from, numbering the lanes of its two inputs end to end. */
#define FR_LANE_ITSELF(i) (i)
#define FR_LANE_ZIP_LOW(i) ((i) / 2 + (i) % 2 * FR_LANES)
#define FR_LANE_ZIP_HIGH(i) (FR_LANE_ZIP_LOW(i) + FR_LANES / 2)
#define FR_LANE_EVEN(i) (2 * (i))
#define FR_LANE_ODD(i) (2 * (i) + 1)
#define FR_LANE_SWAP1(i) ((i) ^ 1)
#define FR_LANE_SWAP2(i) ((i) ^ 2)
#define FR_LANE_SWAP4(i) (((i) ^ 4) % FR_LANES)
#define FR_LANE_SWAP8(i) (((i) ^ 8) % FR_LANES)
#define FR_LANE_BACK1(i) ((i) >= 1 ? (i)-1 : FR_LANES)
#define FR_LANE_BACK2(i) ((i) >= 2 ? (i)-2 : FR_LANES)
#define FR_LANE_BACK4(i) ((i) >= 4 ? (i)-4 : FR_LANES)
#define FR_LANE_BACK8(i) ((i) >= 8 ? (i)-8 : FR_LANES)

#ifdef __clang__
#define FR_SHUFFLE(a, b, source) __builtin_shufflevector(a, b, FR_EACH_LANE(source))
#else
#define FR_SHUFFLE(a, b, source) __builtin_shuffle(a, b, (fr_vi){FR_EACH_LANE(source)})
#endif

#endif
