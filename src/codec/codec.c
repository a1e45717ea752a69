#include "codec/codec.h"

const codec_ops *const codecs[] = {&lossless_codec, NULL};
