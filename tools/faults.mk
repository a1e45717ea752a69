# The whole fault sweep, of which `make test` takes a sample; docs/contributing.md describes it.
.PHONY: test-faults
test-full: test-faults

test-faults:
	tools/install-packages build test
	$(MAKE) --no-print-directory every-fault
	$(MAKE) --no-print-directory every-fault BUILD=$(BUILD)-sanitized \
	    CMAKE_FLAGS='$(CMAKE_FLAGS) -DTENSORLIFT_SANITIZE=address,undefined'

.PHONY: every-fault
every-fault:
	$(configure) -DTENSORLIFT_TESTS=ON $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target faults
	ctest --test-dir $(BUILD) --parallel $(JOBS) --build-config full --tests-regex '^every_fault' --verbose
