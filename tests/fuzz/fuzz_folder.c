/* The first line is a variant, and the others are a listing. Whatever is chosen is in the listing. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/folder.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    char *text = text_format("%.*s", (int)size, (const char *)bytes), *rest;
    const char *variant = strtok_r(text, "\n", &rest);
    tl_error error;
    text_list names = {0};
    for (const char *name; variant && (name = strtok_r(NULL, "\n", &rest));) text_list_add(&names, name, &error);

    folder_choice choice;
    numbering part;
    if (folder_choose("fuzz", &names, size % 2 ? variant : NULL, &choice, &error) == TL_OK) {
        assert(folder_find(&names, choice.name));
        if (numbering_find(choice.name, &part)) free(numbering_rename(choice.name, &part, part.total));
    }
    text_list_release(&names);
    free(text);
    return 0;
}
