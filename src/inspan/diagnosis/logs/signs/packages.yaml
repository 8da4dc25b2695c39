# Signs that a package is absent, or does not match the rest.

terms:
  built_for_another: |
    undefined symbol: \w
    version [a-z]{3,10}_[\d.]+ not found \(required by
    version (?:glibcxx|glibc|cxxabi)_[\d.]+ not found
    operator torchvision::nms does not exist
    compiled with different cuda (?:major)? versions
    mismatches the version that was used to compile pytorch
    cant load c\+\+/cuda extensions|xformers (?:was built for|wasnt build with cuda)
    numpy\.dtype size changed|compiled using numpy 1\.x cannot be run
    (?:import|os)error[:(] lib(?:cudart|cublas|nvrtc|amdhip64|hipblas|c10_|torch_)\w*\.so
  too_old: |
    is required for a normal functioning of this module, but found
    importerror: \w+ version is wrong
  # vLLM only warns when its extension does not load, and fails at the first use.
  no_operator: |
    _opnamespace \w+ object has no attribute

signs:
  - cause: missing-module
    seen: vLLM recognises an AMD card through the amdsmi package, which is not installed.
    says: |
      no module named amdsmi
    given:
      - $no_gpu
      - |
        $rocm
        failed to import from amdsmi
    survivable: true
    fix: >-
      Install amdsmi from your ROCm: pip install /opt/rocm/share/amd_smi

  - cause: missing-module
    seen: vLLM found no GPU, and it cannot recognise an AMD card without the amdsmi package.
    says: no module named amdsmi
    given:
      - $no_gpu
    unless: |
      $nvidia_card
      \+cu1\d\d|--gpus|libcuda\.so|nvidia-smi
    confidence: likely
    survivable: true
    fix: >-
      For an AMD card, install amdsmi from your ROCm: pip install /opt/rocm/share/amd_smi. For an
      NVIDIA card, check the driver, and give the container `--gpus all`.

  - cause: version-skew
    seen: vLLM's extension was built for other libraries than those installed.
    says: $built_for_another
    given:
      - $no_operator

  - cause: missing-module
    seen: vLLM's compiled extension is not installed.
    says: |
      no module named vllm\._\w*c
    given:
      - $no_operator

  - cause: missing-module
    seen: vLLM warned that its compiled extension is not installed, and did not go on to work.
    says: no module named vllm\._c\)
    confidence: possible
    survivable: true

  - cause: version-skew
    seen: A compiled package was built for other libraries than those installed.
    says: $built_for_another
    survivable: true
    in_warnings: false

  - cause: version-skew
    seen: The server's compiled extension could not be loaded beside the libraries that are installed.
    says: failed to import from vllm\._c with importerror.{0,200} (?:undefined symbol|version glibc)
    confidence: possible
    survivable: true

  - cause: version-skew
    seen: The nodes run different versions.
    says: |
      version mismatch: the cluster was started with
      mismatched [nr]ccl version
      (?:python|ray) (?:minor)? versions? differs? between client and server
    survivable: true

  - cause: version-skew
    seen: The ranks load different versions of NCCL or RCCL.
    says: $mixed_nccl
    given:
      - |
        $died
        message truncated
      - $several_nodes
    confidence: likely
    survivable: true

  - cause: version-skew
    seen: A rank got a message of the wrong size, as when nodes differ in NCCL or its settings.
    says: |
      message truncated: receiv(?:ed|ing) \d+ bytes instead of
    confidence: likely

  - cause: missing-module
    seen: Python found a bare folder of the package's name, and not the installed package.
    says: |
      importerror: cannot import name \w+ from \w+ \(unknown location\)
    confidence: likely
    survivable: true
    in_warnings: false
    fix: Start from a folder that holds none of that name, and install the package in this Python.

  - cause: version-skew
    seen: Two installed packages do not fit each other.
    says: |
      importerror: cannot import name
      could not run \w+::\w+ with arguments from the (?:cuda|hip) backend
      $no_operator
      data did not match any variant of untagged enum
      expected at most \d+ argument\(s\) but received
      $too_old
      tokenizer\w* has no attribute all_special_tokens_extended
      cant get attribute \w+ on <module (?:vllm|sglang|ray|torch|transformers)
      attributeerror: module (?:torch|triton|transformers)[\w.]* has no attribute
      torch not compiled with cuda enabled
      is already used by a transformers config
      version \(?[\w.+]+\)? does not match flashinfer
      is installed with version [\w.+]+, which is less than the minimum
    unless: |
      from partially initialized module (?:vllm|sglang) \(most likely
    confidence: likely
    survivable: true
    in_warnings: false

  - cause: missing-module
    seen: Python could not find a package that the program needs.
    says: |
      (?:modulenotfound|import|system) error: no module named
      python[\d.]*: no module named
      packagenotfounderror: no package metadata
      (?:importerror|oserror): lib[\w.+-]+: cannot open shared object
      (?:ray is required|failed to import ray|ray is not installed|unable to load ray)
      error: [\w-]{1,30} (?:is|are) not installed
      (?:import|modulenotfound)error: .{0,80} (?:please|pip) install
      (?:ray|vllm): command not found
      no such file or directory: (?:ninja|nvcc|hipcc)|could not find nvcc and default
      fatal error: [\w/]+\.h: no such file|(?:nvcc|ninja): (?:command)? not found
      cuda_home environment variable is not set
      requires the following packages that were not found
      importerror: .{0,60} requires the \w+ library
    unless: $too_old
    survivable: true
    in_warnings: false
