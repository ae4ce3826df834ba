/* Copies that change which dimension is dense. */
#include "restride.h"

#include "axes.h"
#include "ferrule.h"

#include <ferrule/vec.h>
#include <string.h>

enum { TILE = 64, TILES_PER_THREAD = 8 };

typedef struct transpose {
    char *to;
    const char *from;
    int64_t size; /* of an element */
    axes planes;
    axis rows, columns; /* of the source, in which columns are dense. In the destination rows are. */
    int64_t tile_rows, tile_columns, down, across;
} transpose;

/* Each element gets a 32-bit lane, with no conversion that could change its bits. */
FR_INLINE fr_vf load_lanes(const void *from, int64_t size) {
    return size == 4 ? fr_vload(from) : (fr_vf)(size == 2 ? fr_vload_u16(from) : fr_vload_i8(from));
}

FR_INLINE void store_lanes(void *to, int64_t size, fr_vf lanes) {
    if (size == 4)
        fr_vstore(to, lanes);
    else if (size == 2)
        fr_vstore_u16(to, (fr_vi)lanes);
    else
        fr_vstore_i8(to, (fr_vi)lanes);
}

/* Through a buffer, so that both tensors are touched in whole cache lines: at a stride that is a power of
 * two, lines would evict each other before their second use. The last square of a row overlaps the one
 * before. */
FR_INLINE void move_tile(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int64_t rows,
                         int64_t columns, int64_t size) {
    _Alignas(64) char buffer[TILE * TILE * 4];
    for (int64_t next_row = 0; next_row < rows; next_row += FR_LANES) {
        for (int64_t next_column = 0; next_column < columns; next_column += FR_LANES) {
            int64_t row = fr_min(next_row, rows - FR_LANES), column = fr_min(next_column, columns - FR_LANES);
            const char *source = from + row * from_pitch + column * size;
            fr_vf square[FR_LANES];
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++) square[i] = load_lanes(source + i * from_pitch, size);
            fr_vtranspose(square);
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++)
                store_lanes(buffer + ((column + i) * TILE + row) * size, size, square[i]);
        }
    }
    for (int64_t column = 0; column < columns; column++) {
        /* The next tile is below this one, in rows too short for the processor to fetch by itself. */
        for (int64_t at = 0; at < columns * size; at += 64)
            __builtin_prefetch(from + (rows + column) * from_pitch + at, 0, 2);
        char *line = to + column * to_pitch;
        const char *staged = buffer + column * TILE * size;
        if (rows < TILE) {
            memcpy(line, staged, (size_t)(rows * size));
            continue;
        }
        FR_UNROLL
        for (int64_t at = 0; at < TILE * size; at += (int64_t)sizeof(fr_vi))
            fr_vstore_int(line + at, fr_vload_int(staged + at));
    }
}

/* With one side shorter than a vector, the inner loop takes the other. */
FR_INLINE void move_strip(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int64_t rows,
                          int64_t columns, int64_t size) {
    if (rows > columns)
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = 0; row < rows; row++)
                memcpy(to + column * to_pitch + row * size, from + row * from_pitch + column * size,
                       (size_t)size);
    else
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++)
                memcpy(to + column * to_pitch + row * size, from + row * from_pitch + column * size,
                       (size_t)size);
}

FR_INLINE void move_tiles_of(const transpose *job, int64_t begin, int64_t end, int64_t size) {
    int64_t to_pitch = job->columns.to * size, from_pitch = job->rows.from * size;
    for (int64_t tile = begin; tile < end; tile++) {
        cursor plane;
        seek(&plane, &job->planes, tile / job->down / job->across);
        int64_t row = tile % job->down * job->tile_rows,
                column = tile / job->down % job->across * job->tile_columns;
        int64_t rows = fr_min(job->tile_rows, job->rows.size - row),
                columns = fr_min(job->tile_columns, job->columns.size - column);
        char *to = job->to + (plane.to + row) * size + column * to_pitch;
        const char *from = job->from + (plane.from + column) * size + row * from_pitch;
        if (rows >= FR_LANES && columns >= FR_LANES)
            move_tile(to, to_pitch, from, from_pitch, rows, columns, size);
        else
            move_strip(to, to_pitch, from, from_pitch, rows, columns, size);
    }
}

static void move_tiles(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const transpose *job = data;
    if (job->size == 4)
        move_tiles_of(job, begin, end, 4);
    else if (job->size == 2)
        move_tiles_of(job, begin, end, 2);
    else
        move_tiles_of(job, begin, end, 1);
}

fr_status restride(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    if (fr_numel(to) == 0) return FR_OK;
    axis given[FR_MAX_RANK];
    for (int d = 0; d < to->rank; d++) given[d] = (axis){to->sizes[d], to->strides[d], from->strides[d]};
    transpose job = {.to = to->data,
                     .from = from->data,
                     .size = fr_dtype_size(to->dtype),
                     .planes = in_memory_order(given, to->rank)};
    job.rows = take_innermost(&job.planes);
    int dense = job.planes.count - 1;
    while (dense >= 0 && job.planes.at[dense].from != 1) dense--;
    if (job.size > 4 || job.rows.to != 1 || job.rows.from == 1 || dense < 0) return fr_copy(ctx, to, from);

    job.columns = take_axis(&job.planes, dense);
    job.tile_rows = job.columns.size < FR_LANES ? TILE * TILE / FR_LANES : TILE;
    job.tile_columns = job.rows.size < FR_LANES ? TILE * TILE / FR_LANES : TILE;
    job.down = fr_ceil_div(job.rows.size, job.tile_rows);
    job.across = fr_ceil_div(job.columns.size, job.tile_columns);
    int64_t area = fr_min(job.rows.size, job.tile_rows) * fr_min(job.columns.size, job.tile_columns);
    fr_parallel_for(ctx, positions_in(&job.planes) * job.down * job.across,
                    (int64_t)TILES_PER_THREAD * TILE * TILE / area, move_tiles, &job);
    return FR_OK;
}

fr_status force_stride_order_cpu(fr_context *ctx, const ferrule_force_stride_order_args *a) {
    return restride(ctx, &a->out, &a->x);
}
