# The GPU kernels; docs/contributing.md describes these targets.
.PHONY: kernels check-kernels test-kernels
lint: check-kernels
GPU ?= cuda:0

kernels check-kernels:
	tools/install-packages lint
	tools/build-kernels $(if $(filter check-kernels,$@),--check)

# Needs an NVIDIA GPU, and the CUDA toolkit's compute-sanitizer.
test-kernels:
	$(configure) -DTENSORLIFT_TESTS=ON $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target codec_kernels codec_dequantize
	for tool in memcheck racecheck synccheck; do for test in codec_kernels codec_dequantize; do \
	    compute-sanitizer --tool $$tool --target-processes all --report-api-errors no --error-exitcode 1 \
	        $(BUILD)/tests/$$test $(GPU) || exit 1; \
	done; done
