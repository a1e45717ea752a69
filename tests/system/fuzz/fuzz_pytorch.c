/* PyTorch checkpoints: whole files in either form, and a pickle alone, whose size no container has to agree with. */
#include "format/pytorch.h"
#include "tables.h"

static void check_pickle(const input *given) {
    archive_member stored = {.name = "0", .offset = 64, .size = 96};
    storage_table storages = {.items = &stored, .count = 1};
    pickle graph = {.name = "the-file", .bytes = given->bytes, .size = given->size};
    header table = {0};
    pickle_id root;
    tl_error error;
    tl_status status = name_table_build(&storages.by_key, &stored, 1, sizeof stored, &error);
    if (status == TL_OK) status = pickle_read(&graph, &root, &error);
    if (status == TL_OK)
        status = pytorch_flatten(&graph, root, &storages, &(file_start){"the-file", NULL, 0, 160}, &table, &error);
    if (status != TL_PENDING && succeeded(status, &error))
        for (size_t i = 0; i < table.tensor_count; i++) {
            const tl_tensor *tensor = &table.tensors[i];
            assert(tensor->offset >= 64 && tensor->offset <= 160 && tensor->stored_bytes <= 160 - tensor->offset);
        }
    header_release(&table);
    pickle_release(&graph);
    name_table_release(&storages.by_key);
}

const fuzz_case fuzz_cases[] = {{'f', check_file}, {'p', check_pickle}, {0}};
