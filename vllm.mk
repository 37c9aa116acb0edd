# The tests against real vLLM engines run on a CPU build, in an environment of its own.
VLLM_VENV := .venv-vllm
VLLM_ENV := VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo \
	TORCH_COMPILE_DISABLE=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1

.PHONY: test-vllm
test-vllm: $(VLLM_VENV)/installed
	env -u PYTHONDONTWRITEBYTECODE $(VLLM_ENV) $(VLLM_VENV)/bin/pytest -m vllm tests/test_vllm*.py $(ARGS)

$(VLLM_VENV)/installed: requirements/vllm.txt requirements/vllm-builds.txt
	python3 -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --no-deps --no-compile -r requirements/vllm.txt
	$(VLLM_VENV)/bin/pip install --quiet --no-deps --no-compile --require-hashes -r requirements/vllm-builds.txt
	$(VLLM_VENV)/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
