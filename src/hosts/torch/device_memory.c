/* Memory of a library's own device. PyTorch has no C function for an allocator, but it imports DLPack. */
#include "../common/dlpack.h"
#include "bridge.h"

#include <stdlib.h>

typedef struct memory {
    dl_managed managed;
    const fr_allocator *allocator;
    int64_t size, stride;
} memory;

static void delete_memory(dl_managed *self) {
    ((memory *)self)->allocator->release(self->dl_tensor.data);
    free(self);
}

void *fr_torch_device_memory(const fr_allocator *allocators, int32_t device, int64_t bytes) {
    const fr_allocator *allocator = &allocators[device];
    memory *self = malloc(sizeof *self);
    void *data = self ? allocator->allocate(fr_max(bytes, 1)) : NULL;
    if (!data) {
        free(self);
        return NULL;
    }
    const dl_tensor tensor = {data, DL_EXTENSION_DEVICE, device,        1, DL_UNSIGNED, 8,
                              1,    &self->size,         &self->stride, 0};
    *self = (memory){{tensor, NULL, delete_memory}, allocator, bytes, 1};
    return self;
}
