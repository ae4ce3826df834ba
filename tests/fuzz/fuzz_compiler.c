/* A libFuzzer target for the schema and contract parsers, the checks and the emitters.
 *
 * The input is a manifest. It is also tried whole as a schema, a pattern and a clause, which reaches the
 * parsers without having to be valid YAML. */
#include "emit.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void try_parsers(arena *memory, const char *text) {
    compiler c = {.memory = memory};
    source file = {.path = "fuzz", .folder = "", .text = text, .size = strlen(text)};
    node scalar = {.kind = SCALAR, .file = &file, .text = text, .bytes = file.size};
    const schema *parsed = parse_schema(&c, &scalar);
    if (parsed) print_schema(memory, parsed);
    parse_pattern(&c, &scalar);
    parse_clause(&c, &scalar, "a clause");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static FILE *nowhere;
    if (!nowhere) nowhere = fopen("/dev/null", "w");
    arena memory = {0};
    try_parsers(&memory, copy_text(&memory, (const char *)data, size));

    compiler c = {.memory = &memory};
    library lib = {.given_namespace = NULL};
    read_manifest_text(&c, &lib, "/nonexistent/ops.yaml", (const char *)data, size);
    check_library(&c, &lib);
    void (*const emitters[])(writer *, const library *) = {emit_header, emit_calls, emit_glue, emit_python,
                                                           emit_description};
    for (int i = 0; !c.errors && i < COUNT(emitters); i++) emitters[i](&(writer){.memory = &memory}, &lib);
    print_diagnostics(&c, nowhere);
    release(&memory);
    return 0;
}
