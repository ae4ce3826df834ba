/* The keys of a manifest and of an entry, from which both the reader's checks and the JSON Schema come. */
#include "emit.h"

typedef struct manifest_key {
    const char *name, *shape, *meaning; /* the shape is JSON Schema, with ' for " */
} manifest_key;

#define ONE_TEXT "'type': 'string'"
#define TEXTS "'type': ['array', 'string', 'null'], 'items': {'type': 'string'}"
#define FLAG "'type': 'boolean'"
#define MAP "'type': ['object', 'null']"
#define TEXT_OR_MAP "'type': ['string', 'object', 'null']"
#define ENTRIES "'type': ['array', 'null'], 'items': {'$ref': '#/definitions/entry'}"
#define LIST "'type': ['array', 'null']"
#define CASTS "{'enum': ['float32', 'bfloat16', 'float16', 'lower']}"
#define KERNELS "'properties': {'CPU': {}, 'CUDA': {}, 'PrivateUse1': {}, 'CompositeExplicitAutograd': {}}"

static const manifest_key OF_MANIFEST[] = {
    {"namespace", ONE_TEXT, "The operators are torch.ops.<namespace>.*, and the header is <namespace>.h."},
    {"doc", ONE_TEXT, "The Python module's docstring."},
    {"ops", ENTRIES, "The entries."},
    {"types", MAP, "Dtype variables that every entry of this file may use."},
    {"include", TEXTS, "More manifests of the same library."},
    {"extends", ONE_TEXT, "The manifest whose operators this one adds kernels to."},
    {"sources", TEXTS, "C, C++, CUDA and assembly files, objects and archives."},
    {"tiered_sources", TEXTS, "Files compiled once for each CPU tier."},
    {"typed_sources", MAP, "For a dtype variable, the files compiled once for each of its dtypes."},
    {"cflags", TEXTS, "Flags for C and assembly."},
    {"cxxflags", TEXTS, "Flags for C++."},
    {"nvcc_flags", TEXTS, "Flags for CUDA."},
    {"ldflags", TEXTS, "Flags for the linker."},
    {"include_dirs", TEXTS, "Where to find headers."},
    {"library_dirs", TEXTS, "Where to find libraries."},
    {"libraries", TEXTS, "Libraries to link, by name or path."},
    {"layers", ONE_TEXT, "A Python file of layers, for Hugging Face's kernelize."},
    {"allocator", "'type': ['object', 'array', 'string']", "A device back end's memory."},
    {0}};

/* A back end's, which have readers of their own. */
static const manifest_key OF_BACK_END[] = {
    {"backend", ONE_TEXT, "The name of a back end's device."},
    {"fallback", "'enum': ['cpu']", "Where a back end runs the operators that it has no kernel for."},
    {"supported", LIST, "PyTorch's operators that a back end has kernels for."},
    {"official", LIST, "The same."},
    {"autograd", LIST, "The same, with gradients."},
    {"custom", LIST, "A back end's own operators."},
    {"custom_autograd", LIST, "The same, with gradients."},
    {0}};

static const manifest_key OF_ENTRY[] = {
    {"func", ONE_TEXT, "The schema, such as scale(Tensor x, float by=2) -> Tensor."},
    {"doc", "'type': ['string', 'null']", "The function's docstring."},
    {"borrows", ONE_TEXT, "An earlier operator whose contract this one, its backward, shares."},
    {"types", MAP, "Dtype variables, such as T: [float32, bfloat16]."},
    {"tensors", MAP, "A pattern for each tensor, such as x: T[N, D]."},
    {"let", MAP, "Names for values, such as Half: D // 2."},
    {"require", "'type': ['array', 'string', 'null']", "Clauses that must hold."},
    {"dispatch", MAP ", " KERNELS, "The C function for each kind of device."},
    {"prepare", TEXT_OR_MAP ", " KERNELS, "A C function that finds the sizes that depend on data."},
    {"plan", ONE_TEXT, "A C function that does once, for each set of sizes, what needs no data."},
    {"reference", ONE_TEXT, "The operator in PyTorch, such as reference.py:scale."},
    {"defined_by", ONE_TEXT,
     "The Python module that defines the operator, to which this entry only adds kernels."},
    {"flops", "'type': ['string', 'integer']",
     "What PyTorch's counter adds for a call, such as 2 * M * N * K."},
    {"fake", ONE_TEXT, "A fake kernel, for results that `tensors` does not describe."},
    {"backward", TEXT_OR_MAP,
     "A formula for each input's gradient, a Python function, or the word `reference`."},
    {"jax_backward", MAP, "For JAX, the formulas that `backward` has in PyTorch's terms."},
    {"jvp", TEXT_OR_MAP, "A formula for each output's tangent."},
    {"output_differentiability", "'type': ['array', 'object']",
     "False for an output that has no gradient: one flag for each result, or by name."},
    {"vmap", ONE_TEXT, "`one_call`, `loop`, or a batching rule such as rules.py:scale."},
    {"numbers", TEXTS, "The tensor arguments that take a Python number too."},
    {"out", FLAG, "Adds an .out overload."},
    {"tags", TEXTS, "PyTorch's tags."},
    {"autocast", "'anyOf': [" CASTS ", {'type': 'object', 'additionalProperties': " CASTS "}]",
     "What autocast casts the floating inputs to, or each of them."},
    {"inline", FLAG, "Inductor compiles the reference in the operator's place."},
    {"device_check", "'enum': ['NoCheck', 'ExactSame']", "NoCheck allows tensors on different devices."},
    {"element_check", "'enum': ['NoCheck', 'OnHost']",
     "NoCheck leaves clauses on elements to a device's kernel."},
    {"samples", LIST, "Values of names, for check and bench."},
    {"tolerance", "'type': ['number', 'string', 'array', 'object']", "What check allows."},
    {"compare", ONE_TEXT,
     "What check compares results with, where their order is free, such as reference.py:same."},
    {"surrogate_gradients", TEXTS, "The arguments whose gradient is meant to differ from the reference's."},
    {"ranges", MAP, "What check draws from, for a tensor, a number or a dimension."},
    {"draw", MAP, "A Python expression that makes a tensor for check."},
    {"special_values",
     "'type': ['array', 'boolean'], 'items': {'enum': ['nan', 'infinities', 'zeros', 'ties', 'large']}",
     "Those that check may put in the inputs. The default is all."},
    {"kernels", LIST, "ExecuTorch's form of `dispatch`."},
    {0}};

static const manifest_key OF_EXTENSION[] = {
    {"op", ONE_TEXT, "With `extends`, the operator to give kernels to."}, {0}};

static const char *names_of(compiler *c, const manifest_key *keys, const char **kept) {
    strings names = {0};
    for (; !*kept && keys->name; keys++) PUSH(c->memory, names, keys->name);
    return *kept ? *kept : (*kept = join(c->memory, names, " "));
}

const char *manifest_keys(compiler *c) { return names_of(c, OF_MANIFEST, &c->manifest_keys); }
const char *entry_keys(compiler *c) { return names_of(c, OF_ENTRY, &c->entry_keys); }

static const char *properties_of(arena *memory, const manifest_key *keys) {
    strings properties = {0};
    for (const manifest_key *key = keys; key->name; key++) {
        char *shape = format(memory, "%s", key->shape);
        for (char *quote = shape; (quote = strchr(quote, '\''));) *quote = '"';
        PUSH(memory, properties,
             format(memory, "\n\"%s\": {%s, \"description\": %s}", key->name, shape,
                    json_string(memory, key->meaning)));
    }
    return join(memory, properties, ",");
}

void emit_json_schema(writer *w) {
    static const char *const closed = "\"type\": \"object\", \"additionalProperties\": false, \"properties\"";
    arena *memory = w->memory;
    line(w, "{\"$schema\": \"http://json-schema.org/draft-07/schema#\", \"title\": \"A Ferrule manifest\",");
    line(w, "%s: {%s,%s},", closed, properties_of(memory, OF_MANIFEST), properties_of(memory, OF_BACK_END));
    line(w,
         "\"definitions\": {\"entry\": {\"anyOf\": [{\"required\": [\"func\"]}, {\"required\": [\"op\"]}],");
    line(w, "%s: {%s,%s}}}}", closed, properties_of(memory, OF_ENTRY), properties_of(memory, OF_EXTENSION));
}
