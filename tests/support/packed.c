#include "support/packed.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "codec/codec.h"
#include "format/tlpack.h"
#include "support/weights.h"

file_image tlpack_image(file_image original, size_t frame_size, uint64_t seed) {
    static uint8_t frame[LOSSLESS_FRAME_BYTES + LOSSLESS_HEADER_BYTES];
    const tlpack_header container = {original.size, round_up(original.size, frame_size) / frame_size, seed};
    file_image packed = {0};
    tlpack_write_header(&container, frame);
    image_add(&packed, frame, TLPACK_HEADER_BYTES);
    tlpack_entry *table = malloc(tlpack_table_bytes(&container));
    if (!table) abort();
    for (size_t i = 0; i < container.frame_count; i++) {
        const codec_job job = {.stored = frame,
                               .stored_size = sizeof frame,
                               .decoded = original.bytes + i * frame_size,
                               .frame_size = (uint32_t)smaller(frame_size, original.size - i * frame_size),
                               .seed = seed + i,
                               .dtype = TL_DTYPE_BF16};
        table[i] = (tlpack_entry){job.frame_size, lossless_codec.encode(&job)};
        image_add(&packed, frame, table[i].stored);
    }
    tlpack_seal_table(&container, table);
    image_add(&packed, table, tlpack_table_bytes(&container));
    free(table);
    return packed;
}

file_image weights_image(size_t size) {
    char json[129];
    text_print(json, sizeof json, "{'w':{'dtype':'BF16','shape':[%20zu],'data_offsets':[0,%20zu]}}%48s", size / 2, size,
               "");
    file_image image = safetensors_image(json, size);
    fill_weights(image.bytes + image.size - size, size, TL_DTYPE_BF16, TL_DTYPE_BF16, 1);
    return image;
}
