# What the first error points to by its kind and its place, where no message is known.

terms:
  # These are matched against "kind: message".
  follow_on: |
    engine core (?:initialization failed|proc .{0,40} died)|engine process failed to start
    workerproc initialization failed|worker failed with error|worker .{0,40} died
    engine ?dead ?error|engine ?generate ?error|background loop (?:has errored|is stopped)
    engine loop has died
    childfailederror|processexitedexception|actordiederror|rayactorerror|^raytaskerror: ray::
    ^(?:systemexit|keyboardinterrupt|cancellederror|eoferror|brokenpipeerror|connectionreseterror)
    connection (?:reset|closed) by peer|remote process exited|broken pipe
    ^runtimeerror: cancelled|rank \d+ scheduler (?:is dead|died)|initialization failed\. please see
    error raised in subprocess|failed to be inspected|^calledprocesserror: .*models\.registry
  # These are matched against "path:function;" for each frame, then ">" and the failing line.
  in_importing: |
    :<module>;>(?:from|import)|>(?:from [\w.]+ import|import \w)
    :(?:_find_and_load|import_module|exec_module);
    -packages/[^;]*:<module>;[^;]*-packages/[^;]*:<module>;
  in_configuring: |
    :(?:create_\w*config|from_cli_args|parse_args|prepare_server_args|check_server_args);
    :(?:check_and_update_config|validate_parsed_serve_args|verify_with_parallel_config);
    (?:arg_utils|server_args|vllm/config(?:/\w+)?|configs/model_config)\.py:
  in_connecting: |
    :(?:init_device|init_\w*distributed\w*|init_process_group|initialize_ray_cluster);
  in_loading: |
    :(?:_?load_model|_?load_weights|weight_loader\w*|_?initialize_model|get_model);
    :(?:_?from_pretrained|process_weights_after_loading|create_weights|get_tokenizer);
    :(?:snapshot|hf_hub)_download;|model_loader/|worker/loading/
  in_capture: |
    :(?:profile_run|_dummy_\w*run|determine_\w*available_\w+|compile_or_warm_up_model);
    :(?:_?initialize_kv_caches?|init_memory_pool|init_\w+_graphs|_?capture\w*|\w*warm_?up\w*);
  in_serving: |
    :(?:execute_model|run_busy_loop|event_loop_\w+|step|sample_tokens|run_batch|generate);
    :(?:create_(?:chat_)?completion|output_handler|run_asgi|run_engine_loop);
  loading_began: |
    starting to load model|load weight begin|loading (?:safetensors|pt) checkpoint
  capture_began: |
    model loading took|loading model weights took|load weight end
    capturing cuda ?graph|capture cuda graph begin
  weight_name: |
    \.(?:q?weight|bias|scales|qzeros|g_idx|w13_|w2_|[kv]_scale|input_scale)|layers\.\d

errors:
  - cause: model-damaged
    seen: One of the model's JSON files cannot be read.
    error:
      message: "expecting (?:value|property name|, delimiter).*line \\d|eof while parsing"
      phase: configuring|loading
    confidence: likely

  - cause: model-damaged
    seen: One of the model's files cannot be read.
    error:
      kind: safetensor|unpickling|badzip|jsondecode|unicodedecode
      phase: configuring|loading
    confidence: likely

  - cause: model-not-found
    seen: A file of the model is not where the program looked.
    error:
      kind: notfound|hfvalidation|oserror
      within: huggingface_hub/|modelscope/|transformers/utils/hub|transformers_utils/
      unless: errno (?:1|[3-9]|2\d)|connect|module
    confidence: possible

  - cause: hub-unreachable
    seen: A call to the model hub failed on the way.
    error:
      kind: timeout|connect|ssl|proxy|protocol|gaierror|maxretry|chunked
      within: huggingface_hub/|modelscope/
    confidence: likely

  - cause: triton-unusable
    seen: The C compiler could not build Triton's launcher.
    error:
      kind: calledprocesserror|inductorerror|backendcompilerfailed
      message: (?:gcc|cc|clang),.*(?:main|cuda_utils|hip_utils|launcher)\.c
    confidence: likely

  - cause: triton-kernel-failed
    seen: Triton raised an error while it compiled a kernel.
    error:
      within: triton/(?:compiler/\w+|backends/\w+/compiler)\.py:\w+;>
      unless: (?:cuda|hip)\]? error|triton error
    confidence: likely

  - cause: worker-stalled
    seen: The engine waited for a worker, and no answer came.
    error:
      kind: timeout
      within: shm_broadcast\.py|multiproc_executor\.py|compiled_dag
    confidence: likely
    fix: &stalled >-
      Look above for an error from one of the workers. If there is none, `py-spy dump --pid` on
      each shows where it waits. `inspan doctor` tests the cards and the links between them.

  - cause: bad-setting
    seen: The program was given an argument that this version does not take.
    error:
      kind: typeerror
      message: (?:args|llm|params)\.__init__\(\) got an unexpected keyword|^unexpected keyword
    confidence: likely

  - cause: model-unsupported
    seen: The attention backend that was chosen lacks something that this model needs.
    error:
      kind: typeerror
      message: impl\.__init__\(\) got an unexpected keyword
    confidence: likely
    fix: Upgrade the server, or choose another --attention-backend.

  - cause: version-skew
    seen: A function was called with arguments that its installed version does not take.
    error:
      kind: typeerror
      message: |
        unexpected keyword argument|got multiple values for|incompatible function arguments
        missing \d+ required (?:positional|keyword)|takes .{0,20} positional arguments? but
        mismatched number of arguments|instantiate abstract class|^type object is not subscript
        unsupported operand type\(s\) for \|
    confidence: possible
    fix: &pinned >-
      Install the versions that this release of the server pins, best in a new environment.
      `pip check` lists those that differ.

  - cause: model-unsupported
    seen: The checkpoint's tensors are not those that this version expects for the model.
    error:
      kind: keyerror|valueerror|assertionerror|runtimeerror|indexerror|attributeerror
      within: :(?:_?load_\w*weights?|weight_loader\w*|_load_module|_load_w\w+|load_state_dict);
      unless: (?:cuda|hip|nccl) error|memory
    confidence: likely
    fix: &other_checkpoint >-
      Upgrade the server, or use a checkpoint in a format that it supports for this model. Check
      that config.json, and its quantization_config, belong to these weights.

  - cause: model-unsupported
    seen: The checkpoint has a tensor that this version does not expect for the model.
    error:
      kind: keyerror|valueerror|assertionerror|runtimeerror
      message: $weight_name
      unless: memory|divisible
    confidence: likely
    fix: *other_checkpoint

  - cause: version-skew
    seen: One package asked another for something that its installed version does not have.
    error:
      kind: attributeerror
      message: |
        ^(?:partially initialized)? module [\w.]+ has no attribute|^type object \w+ has no attribute
        (?:config|tokenizer|tokenizerfast|processor|processorfast|backend|cache) (?:object)? has no attr
        (?:args|namespace|params|engine|llm|executor) object has no attr|did you mean
    confidence: likely
    fix: *pinned

  - cause: version-skew
    seen: A package failed while it was imported, as it does beside versions that it does not fit.
    error:
      kind: attributeerror|typeerror|importerror|runtimeerror|valueerror
      phase: importing
      unless: (?:cuda|hip) error|cannot import name|bootstrapping phase
    confidence: possible
    fix: *pinned

  - cause: gpu-not-accessible
    seen: PyTorch failed as it first opened the GPU.
    error:
      within: torch/cuda/__init__\.py:_lazy_init;>
      unless: memory
    confidence: possible

  - cause: version-skew
    seen: transformers and the code that uses it disagree on what an object holds.
    error:
      kind: attributeerror
      package: ^transformers
    confidence: possible
    fix: *pinned

  - cause: driver-mismatch
    seen: ROCm could not even tell the card's free memory, as with a driver older than its libraries.
    error:
      message: "hip error: invalid argument"
      within: :mem_get_info;
    confidence: possible

  - cause: model-unsupported
    seen: The model's configuration holds something that this version does not know.
    error:
      kind: keyerror
      phase: configuring|loading
    confidence: possible

signs:
  - cause: worker-stalled
    seen: A call to a worker timed out, or a collective did.
    says: $timed_out
    confidence: possible
    fix: *stalled

  - cause: worker-died
    seen: A process crashed in native code, with no exception of its own.
    says: |
      segmentation fault|segfault encountered|sigsegv|illegal instruction \(core|code[:=]? (?:-11|139)[^\d]
    confidence: possible
    fix: >-
      The stack after the message names the library. Upgrade it, and check that it was built for
      this PyTorch and this driver. `inspan doctor` tests the cards.

  - cause: worker-died
    seen: A worker ended, and the log shows no error of its own.
    says: |
      worker ?(?:proc)? [\w-]{0,30} died unexpectedly|rank \d+ scheduler (?:is dead|died)
      worker .{0,40} died, exit code: -(?:6|4)|worker unexpectedly died|actor died unexpectedly
      scheduler_pipe_readers\[i\]\.recv
    confidence: possible

  - cause: engine-died
    seen: The engine's process ended, and the log shows no error of its own.
    says: |
      engine core proc .{0,24} died unexpectedly|engine (?:loop has|process \(pid \d+\)) died
    confidence: possible
    fix: Look above for the engine's own error, and in `dmesg` for a kill for want of memory.
