#include "codec/codec.h"

#include <string.h>

const codec_ops *const codecs[] = {&lossless_codec, NULL};

void codec_run(const codec_ops *codec, codec_direction direction, const codec_batch *batch) {
    size_t packed = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        const codec_job *job = &batch->jobs[i];
        if (direction == CODEC_DECODE) {
            if (!codec->decode(job) && i < *batch->status) *batch->status = i;
            continue;
        }
        const uint32_t size = batch->status[i] = codec->encode(job);
        if (batch->packed && size) memcpy(batch->packed + packed, job->stored, size);
        packed += size;
    }
}
