# What the first error points to by its complaint and its subject, wherever it was raised.
# A message that has two subjects is about the one that comes first here.

terms:
  refuses: |
    unsupported|not (?:currently|yet|be)? (?:support|implemented|compatible|allowed|enabled|valid)
    (?:does|do|is|ca)nt (?:currently|yet)? support|only (?:support|works|available)|supported only
    incompatible|requires|must (?:be|have|not|use|set)|cannot be (?:used|set|enabled)|should be
    invalid|unknown|unrecognized|no (?:valid|supported|suitable)|too old|expected one of
    does not match|(?:smaller|larger|greater|less) than|exceeds
  refusal_kind: |
    ^(?:value|validation|assertion|notimplemented|runtime|import|argument\w*)error|^exception|^abort
  number_format: |
    b?float(?:8|16)|bf16|fp(?:4|8|16)|e4m3|e5m2|marlin
  card: |
    capabilit|sm_?\d\d|gfx\d|ampere|hopper|blackwell|turing|volta|fa version
    (?:this|your|current|the) (?:gpu|device|hardware|platform)|(?:gpu|cuda|device) arch|[io]n rocm
  setting: |
    [^-]--[a-z]{2,}|^--[a-z]{2,}|vllm_[a-z0-9]+_|sglang_[a-z]+_|\w=[\w.-]+ is not
    max_(?:num|model|lora|seq)_?\w|(?:block|page)[_-]?size|gpu_?memory_?util|mem_fraction
    (?:tensor|pipeline|data|expert)[_-]?parallel|[tdep]p_size|chunked[_-]?prefill|prefix[_-]?cach
    lora is|speculative|(?:tool|tool_?call|reasoning)[_-]?parser|load[_-]?format|kv[_-]?cache[_-]?dtype
    (?:attention|executor|decoding)[_-]?backend|limit_mm|enforce[_-]?eager|quantization argument
  model_part: |
    architecture|model[_-]?type|forcausallm|forconditionalgeneration|forsequenceclass|checkpoint
    quant|gguf|gptq|awq|bitsandbytes|rope|head[_-]?(?:size|dim)|activation|(?:this|the) model
    tokenizer class|config(?:uration)? class
  model_family: |
    llama|llava|qwen|stral|mixtral|gemma|deepseek|glm|phi\d|intern|minicpm|gpt|kimi|olmo|granite
  library: |
    torch|transformers|triton|flash[_-]?(?:attn|infer)|xformers|numpy|bitsandbytes|kernel|vllm
    sglang|cuda|rocm|nccl|python|ray
  servers: |
    ^(?:vllm|sglang)

errors:
  - cause: heads-not-divisible
    seen: One of the model's sizes cannot be split evenly.
    error:
      message: divisible|divide evenly|evenly (?:divide|split)|multiple of|\w%[\w.]+==0
      about: head|expert|partition|shard|tp_|parallel|world|hidden|intermediate|vocab|size_[nk]
    confidence: possible

  - cause: kv-cache-too-small
    seen: The error says that the cache has too little room.
    error:
      message: not enough|insufficient|too small|no available|out of memory|cannot fit
      about: kv[_-]?cache|cache blocks|memory pool|mem[_-]fraction
    confidence: possible

  - cause: gpu-out-of-memory
    seen: The error says that the GPU has too little memory.
    error:
      message: (?:not enough|insufficient|out of) (?:free|gpu|device)? (?:memory|vram)|oom when
      about: gpu|cuda|hip|device|vram
    confidence: possible

  - cause: not-enough-gpus
    seen: The error says that there are too few GPUs.
    error:
      message: |
        (?:not enough|insufficient|more) (?:available)? (?:gpu|device)s|only \d+ (?:gpu|device)
        (?:than|exceeds) (?:the)? (?:total|number of)? (?:available|visible) (?:gpu|device)
    confidence: possible

  - cause: version-skew
    seen: A package asks for another version of one that is installed.
    error:
      message: |
        (?:please|try|need to) (?:upgrad|updat|downgrad)|version mismatch|incompatible version
        (?:requires?|needs?|install) [\w-]{2,24} (?:version)? (?:[><=]=|v?\d+\.\d)
        versions? .{0,40} (?:is required|or (?:higher|later|newer|above)|not (?:support|compatible))
        (?:built|compiled) (?:for|with|against) .{0,40}\d\.\d
      about: $library
      unless: capabilit
    confidence: possible

  - cause: missing-module
    seen: The error says that a package or a tool is absent.
    error:
      message: |
        not installed|(?:please|pip|must) install
        (?:package|library|module|extension) .{0,30} (?:not (?:found|available)|is (?:required|missing))
        (?:not find|failed to (?:find|import|load)) .{0,30} (?:library|package|module|nvcc|\.so)
    confidence: possible

  - cause: dtype-unsupported
    seen: The program refused this number format here. The card itself may have it.
    error:
      kind: $refusal_kind
      message: $refuses
      about: (?:$number_format).*$card|$card.*$number_format
    confidence: possible

  - cause: gpu-arch-missing
    seen: A library refused this GPU.
    error:
      kind: $refusal_kind
      message: $refuses
      about: $card
      unless: (?:cuda|hip) error
    confidence: possible
    fix: Choose another backend, or a release or a build that supports this card.

  - cause: bad-setting
    seen: The error names a setting to change.
    error:
      kind: $refusal_kind
      message: $refuses|please|[^-]--[a-z]{2,}|^--[a-z]{2,}
      about: $setting
      unless: &at_run_time (?:cuda|hip|nccl) error|prompt|request|shape|memory\.
    confidence: possible
    fix: &as_told Change the setting that the message names.

  - cause: model-unsupported
    seen: The program refused something that this model has.
    error:
      kind: $refusal_kind
      message: $refuses|no .{0,30} (?:implementation|scheme)
      about: $model_part
      unless: *at_run_time
    confidence: possible

  - cause: model-unsupported
    seen: The program looked up a kind of model, or a part of one, that this version lacks.
    error:
      kind: keyerror
      message: $model_family|^(?:rope|factor|architectures|quant)
    confidence: possible

  - cause: model-unsupported
    seen: A layer lacks what this checkpoint's format needs of it.
    error:
      kind: attributeerror
      message: (?:linear|moe|parameter|embedding|lmhead) object has no attr
    confidence: possible

  - cause: model-not-found
    seen: A file of the model is not where the program looked.
    error:
      message: no such file|not (?:be)? (?:found|find|exist|locate)|no .{0,30} found
      about: config\.json|config file|safetensors|\.gguf|weights|model (?:path|dir|file)|tokenizer\.
    confidence: possible

  # Where the words say nothing, the place still may.
  - cause: bad-setting
    seen: The server refused its settings.
    error:
      kind: valueerror|validationerror|assertionerror|argument|notimplementederror
      phase: configuring
      package: $servers
    confidence: likely
    fix: *as_told

  - cause: bad-setting
    seen: The server refused its settings.
    error:
      kind: validationerror
      message: validation errors? for \w+(?:config|args)
    confidence: possible
    fix: *as_told

  - cause: model-unsupported
    seen: The server refused the model while it built it.
    error:
      kind: valueerror|assertionerror|notimplementederror
      phase: loading
      package: $servers|^transformers
    confidence: possible

  - cause: version-skew
    seen: A package could not be imported, as happens beside versions that it does not fit.
    error:
      kind: ^importerror
      unless: partially initialized
    confidence: possible
