# Signs in the model's files, its shape, its size and the flags that it was given.

signs:
  - cause: kv-cache-too-small
    seen: The memory left after the weights cannot hold the cache.
    says: |
      larger than the maximum number of tokens that can be stored in kv cache
      larger than the available kv cache memory
      to serve at least one request with the models+ max seq len
      no available memory for the cache blocks
      not enough memory\. please try to increase --mem-fraction-static
      leave no gpu memory for the kv cache
      error: (?:prefill|decode) out of memory

  - cause: gpu-out-of-memory
    seen: Another process holds part of the GPU's memory.
    says: |
      on startup is less than desired gpu memory utilization
      error: the memory capacity is unbalanced
      error in memory profiling\. initial free memory

  - cause: gpu-out-of-memory
    seen: The GPU ran out of memory.
    says: |
      (?:cuda|hip) out of memory(?:\. tried| occurred)
      outofmemoryerror: (?:cuda|hip)
      (?:cuda|hip) (?:error|failure):? (?:\d+|\[\w+\]:?)? out of memory
      hiperroroutofmemory|cudaerrormemoryallocation|cuda_error_out_of_memory
      (?:cu|hip)blas_status_alloc_failed
      triton error \[(?:cuda|hip)\]: .{0,24} out of memory
      failed to cuda calloc|not enough gpu memory
      hsa_status_error_out_of_resources.{0,200} available free mem: \d{1,3} mb
    survivable: true

  - cause: host-out-of-memory
    seen: The machine or the container ran out of main memory.
    says: |
      out of memory: kill(?:ed)? process|invoked oom-killer|oom-kill:constraint
      (?:reason|status):? oomkilled|oomkilled:? true|\d/\d oomkilled
      detected \d+ oom[_-]kill event|killed by the oom killer|result oom-kill
      killed due to (?:the node running low on memory|memory pressure)
      defaultcpuallocator: (?:cant allocate|not enough) memory
      unable to mmap \d+ bytes .{0,200} cannot allocate memory
      error: too large swap space
      node was low on resource: memory
    survivable: true

  - cause: host-out-of-memory
    seen: An allocation in main memory failed.
    says: |
      \[errno 12\] cannot allocate memory|cannot allocate memory \(os error 12\)
      std::bad_alloc|[^f]memoryerror: (?:unable|cannot)
    confidence: likely
    survivable: true

  - cause: host-out-of-memory
    seen: The container's own count shows that the kernel killed a process for its memory.
    says: |
      oom_kill [1-9]
    given:
      - |
        memory\.(?:events|oom_control)
      - $died
    confidence: likely

  - cause: host-out-of-memory
    seen: A process was killed from outside, most often for want of main memory.
    says: |
      (?:exit|return) ?(?:code|status)[:=]? (?:-9|137)
      exited with (?:code|status) (?:-9|137)
      signal 9 \((?:sigkill|killed)\)
      \d killed (?:python|vllm|inspan)
      failed core proc\(s\): \{\w+: -9
    confidence: possible

  - cause: host-out-of-memory
    seen: The shell says that the process was killed, most often for want of main memory.
    says: $killed_in_silence
    confidence: possible

  - cause: heads-not-divisible
    seen: The model cannot be split evenly between this many ranks.
    says: |
      must be divisible by (?:the)? (?:tensor[_-]?parallel|[te]p_?size|tp)
      assertionerror: \d+ is not divisible by \d|assert numerator % denominator == 0
      (?:is|are) not (?:evenly)? divisible by (?:tensor|world|tp|group_?size)
      is not divisible by (?:weight quantization block|min_thread_[nk]|block_[nk])
      size is not aligned with the quantized weight shape
      (?:heads|experts|_size|_dim) [=(]? \d*\)? (?:is not|must be) divisible by
      parallel size \d+ is greater than the number of experts
      assert [\w.]*(?:heads|size) % [\w.]*(?:tp_size|world_size|heads) == 0
    survivable: true
    in_warnings: false

  - cause: dtype-unsupported
    seen: This GPU does not have the number format that the model needs.
    says: |
      bfloat16 is only supported on gpus with compute capability
      type fp8\w+ not supported in this architecture
      fp8\w* data type is not supported on cuda arch
      _scaled_mm is only supported on
      is not supported for ,? the current gpu\. min
      no compiled cutlass_\w+ for (?:a compute capability|cuda device capability)
      (?:device|platform|gpu) does not support (?:bfloat16|bf16|\w{0,2}fp[48])
      no \w{0,2}fp[48] moe backend supports
      kernel requires capability \d+, current compute capability
      quantization is currently not supported in rocm
      is not supported for quantization method
      feature \.bf16 requires \.target sm_80
      conversion from/to f8\w+ is only supported on compute capability
      error: (?:fp8|float8|bfloat16|bf16)\w{0,30} (?:is not|is only) supported
      not implemented for (?:float8_|bfloat16)
    survivable: true
    in_warnings: false

  - cause: dtype-unsupported
    seen: This model overflows in float16.
    says: |
      model type \w+ does not support float16
    fix: Pass --dtype bfloat16, or --dtype float32 on a GPU without bfloat16.

  - cause: model-unsupported
    seen: The software does not know this model's architecture.
    says: |
      are not supported for now
      transformers does not recognize this architecture
      has no (?:vllm|sglang) implementation and the transformers implementation is not
      error: unsupported architectures:
      is not a registered model in the transformers library
      model with architecture \w+ is not supported yet
      transformers implementation of \w+ is not compatible with
      unknown quantization method:
      unrecognized configuration class .{0,200} for this kind of automodel
    survivable: true
    in_warnings: false

  - cause: model-damaged
    seen: A weight file is cut short, or is not what its name says.
    says: |
      error while deserializing header
      pytorchstreamreader failed reading zip archive
      unpicklingerror: invalid load key
      cloned a repository without having git-lfs

  - cause: model-not-found
    seen: The model is gated, and the hub got no token that has access to it.
    says: |
      gatedrepoerror|(?:cannot access|trying to access a) gated repo
    survivable: true

  - cause: model-not-found
    seen: The model's files are not where the program looked.
    says: |
      repo id must (?:be in the form|use alphanumeric)
      (?:repository|revision|localentry) not found (?:error|for url)
      is not a local folder and is not a valid model identifier
      invalid repository id or local directory specified
      does not appear to have a file named
      incorrect path_or_model_id
      cant load (?:the configuration of|tokenizer for)
      cannot find any model weights with
      no supported config format found|could not detect config format
      couldnt connect to https://
      error no file named [\w.,]+ found in directory
      offlinemodeisenabled: cannot reach
      cannot find an appropriate cached snapshot folder
      no such file or directory:? [\w/.-]{1,200}(?:\.safetensors|/config\.json|\.gguf)
    survivable: true
    in_warnings: false

  - cause: model-not-found
    seen: The model is not on this machine, and the hub cannot be reached.
    says: |
      (?:connectionerror|connecttimeout): .{0,60}host=huggingface\.co
    confidence: likely
    survivable: true
    in_warnings: false

  - cause: bad-setting
    seen: The program refused a flag.
    says: |
      error: (?:unrecognized arguments:|argument --[\w/-]+: (?:invalid|expected))
      is greater than the derived (?:max_model_len|context_length)
    in_warnings: false
