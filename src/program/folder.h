/* An exported folder, once it is open. */
#ifndef FERRULE_PROGRAM_FOLDER_H
#define FERRULE_PROGRAM_FOLDER_H

#include "image.h"

#include <ferrule/model.h>

#define IMAGE_FILE "programs.ferrule"

enum { MOST_FILES = 1024 };

typedef struct mapping {
    int64_t name; /* in the image's text */
    char *data;
    int64_t size, claimed; /* the second by weights */
} mapping;

struct fr_model {
    fr_image *image;
    const char **weights;
    int file_count;
    mapping files[MOST_FILES];
};

/* session.c. For a function that appends nothing, and sizes its pages by the capacity and its recurrent
 * states by the length. There must be no more states than pages. */
void set_pools(fr_session *session, int64_t pages, int64_t states);

#endif
