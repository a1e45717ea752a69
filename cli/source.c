#include "source.h"

#include "output.h"
#include "system.h"

tl_status source_open(source *self, const char *location, tl_error *error) {
    const tl_checkpoint_options options = {.size = sizeof options, .variant = self->variant, .interrupt = on_stop};
    const double start = now();
    TRY(tl_checkpoint_open(self->engine, location, &options, &self->checkpoint, error));
    self->open_seconds = now() - start;
    self->info = tl_checkpoint_describe(self->checkpoint);
    print_warnings(self->info->warnings, self->info->warning_count);
    return TL_OK;
}

void source_close(source *self) {
    tl_checkpoint_close(self->checkpoint);
    tl_engine_destroy(self->engine);
}
