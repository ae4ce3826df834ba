/* A call as a node of a graph, in which values are tensors and nothing is written in place.
 *
 * A text gives the arguments by name, with %N for the node's inputs: `x=%0, sizes=[%1, 4], mode="up"`. The
 * outputs are the new values of the written tensors, and then the tensors that the operator makes. Stored
 * graphs have this form, so it can only be added to. */
#ifndef FERRULE_HOSTS_NODE_H
#define FERRULE_HOSTS_NODE_H

#include "../common/values.h"

typedef struct node {
    const fr_op *op;
    const char *arguments;
    fr_tensors inputs; /* contiguous, and with no strides */
    int64_t output_count;
    /* Sets the data of a contiguous output, and its dtype and sizes where the graph has fixed those. */
    fr_status (*output)(fr_context *ctx, void *graph, int64_t index, fr_tensor *t);
    void *graph;
} node;

/* node.c */
fr_status run_node(fr_context *ctx, const node *n);

/* arguments.c. `in` gets a value for each argument. What it points to belongs to the context. */
fr_status parse_arguments(fr_context *ctx, const fr_op *op, const char *text, fr_tensors inputs,
                          fr_value *in);

/* fr_trace for a node, whose inputs have no data. */
FR_EXPORT fr_status fr_trace_node(fr_context *ctx, const fr_op *op, const char *arguments,
                                  const fr_tensor *inputs, int64_t count, fr_value *out, fr_value *names);

/* Fails for a library that only PyTorch in Python can run. */
FR_EXPORT fr_status fr_check_hostable(fr_context *ctx, const fr_library *library);

#endif
