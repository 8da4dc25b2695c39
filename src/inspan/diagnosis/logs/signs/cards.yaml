# Signs that a card cannot be opened, or has no code to run.

terms:
  no_code: |
    invalid device function
    invalid kernel file
    no kernel image is available
    device kernel image is invalid
    (?:hip|cuda) error (?:nobinaryforgpu|invaliddevicefunction|invalidkernelfile|nokernelimage)
    cuda_error_no_binary_for_gpu
    unable to find code object for all current devices
    rocblas error: (?:cannot read|could not load) [\w/.+-]{0,200} tensilelibrary
    illegal seek for gpu arch
    no such file or directory for gpu arch
  # These also appear where another library takes over, or for a card that is not in use.
  code_not_found: |
    no compatible code objects found for
    hip_global\.cpp.{0,80} cannot find symbol with name
    blaslt error: (?:cannot read|could not load) [\w/.+-]{0,200} tensilelibrary
  tritons_code_refused: |
    triton error \[cuda\]: device kernel image is invalid
  gpu_fault: |
    memory access fault by gpu
    hsa_status_error_(?:invalid_isa|illegal_instruction|memory_aperture_violation|exception)
    hsa_status_error_invalid_code_object
    hip error: (?:an illegal memory access|shared object initialization failed|unspecified)
    hw exception by gpu
    illegal (?:opcode|instruction) in command stream
    segmentation fault|segfault encountered
  no_gpu: |
    no (?:hip|cuda) gpus are available
    failed to infer device type
    device string must not be empty
    no (?:rocm|cuda)-capable device is detected
    (?:hip|cuda) error no device
    no accelerator \(cuda, xpu
    could not initialize tensile host: no devices found
    processgroupnccl is only supported with gpus, no gpus found
    0 active drivers \(\[\]\)
    torch\.cuda\.is_available\(\) is false
    setting the available devices to be zero|you might not have a cuda gpu
    no supported device detected|libcuda\.so cannot found|nvml shared library not found
  bad_ordinal: |
    invalid device ordinal
    device >= 0 && device < num_gpus
    assertionerror: invalid device id
    local_?rank \d+ is out of bounds
  bad_index: |
    physical_device_id = device_ids\[device_id\]
  rocr_set: |
    rocr_visible_devices [=:] (?:\d|gpu-)
  hip_or_cuda_set: |
    (?:hip|cuda)_visible_devices [=:] \d
  any_visible: |
    (?:rocr|hip|cuda)_visible_devices
  under_ray: |
    rayworker|ray::|raytaskerror

signs:
  - cause: gfx-override-wrong
    seen: GPU code failed while ROCm took the card for one of another family.
    says: |
      $no_code
      $code_not_found
      $gpu_fault
    given:
      - $foreign_override

  - cause: gfx-override-wrong
    seen: ROCm could not use the value of HSA_OVERRIDE_GFX_VERSION.
    says: |
      hsa_override_gfx_version [\w.]{0,12} is invalid

  - cause: gfx-override-wrong
    seen: ROCm found no GPU, and HSA_OVERRIDE_GFX_VERSION holds a name where it takes numbers.
    says: $no_gpu
    given:
      - |
        hsa_override_gfx_version [=:] gfx\d
    confidence: likely

  - cause: driver-mismatch
    seen: The driver refused a kernel that Triton had just compiled, as one that is too old does.
    says: $tritons_code_refused
    confidence: likely

  - cause: gpu-arch-missing
    seen: A library has no code for this GPU.
    says: $no_code
    unless: $tritons_code_refused

  - cause: gfx-override-wrong
    seen: GPU code faulted while HSA_OVERRIDE_GFX_VERSION was set.
    says: |
      $no_code
      $gpu_fault
    given:
      - $override
    confidence: likely

  - cause: gpu-arch-missing
    seen: The software was not built for this GPU.
    says: |
      sm_\d+ is not compatible with the current pytorch installation
      pytorch no longer supports this gpu because it is too old
      unsupported gpu architecture compute_\d+|value sm_\d+a? is not defined for option
      \(too old\)|requires \.target sm_\d+ or higher|not in the list of target arches
      flashattention only supports ampere gpus|requires gpus with sm\d+ or higher
      one of gpu archs of .{0,40} is invalid or not supported
      hsa_status_error_invalid_isa
      unsupported gpu architecture detected gfx
      $code_not_found
    confidence: likely
    survivable: true

  - cause: triton-unusable
    seen: Triton cannot compile for this GPU, or has no C compiler.
    says: |
      unsupported target: gfx
      is not a recognized processor for this target|ptx \.version [\d.]+ does not support \.target
      failed to find c compiler
      fatal error: python\.h: no such file
    survivable: true

  - cause: driver-mismatch
    seen: The NVSwitch fabric manager is not running, or does not match the driver.
    says: |
      error 802: system not yet initialized|(?:error:|failure \d*) system not yet initialized
    fix: Install the nvidia-fabricmanager of the driver's own version, and start its service.

  - cause: driver-mismatch
    seen: RCCL refuses to run on this GPU's firmware as it is set up.
    says: |
      hsa_no_scratch_reclaim=1 must be set
    survivable: true
    fix: Set HSA_NO_SCRATCH_RECLAIM=1, or update the amdgpu driver and its firmware.

  - cause: driver-mismatch
    seen: The GPU libraries do not fit the installed driver.
    says: |
      driver version is insufficient for (?:cuda|hip) runtime
      nvidia driver on your system is too old
      unsupported display driver / cuda driver combination
      forward compatibility was attempted on non supported hw
      ptx was compiled with an unsupported toolchain
      driver/library version mismatch|nvmlerror_librmversionmismatch
      nvml/rm version mismatch|nvrm: api mismatch
      unsatisfied condition: cuda>=
      cudaerror(?:insufficientdriver|systemdrivermismatch|unsupportedptxversion)
      api call is not supported in the installed cuda driver
      undefined symbol: (?:cu(?:tensormap|mem|device|ctx|launch|func|library)|nvml)
      incompatible kernel and userspace
    survivable: true

  - cause: visible-devices-conflict
    seen: The variables that choose GPUs disagree.
    says: |
      please use hip_visible_devices instead of rocr_visible_devices
      inconsistent values found\. please use either hip_visible_devices
      inconsistent gpu visibility env
      hip_visible_devices contains more devices than rocr_visible_devices
      please dont set rocr_visible_devices when
      conflicting visibility of agent
      assert (?:val == cuda_val|cuda_val == val)
      _visible_devices is set to empty string
      error setting \w+_visible_devices: local range
      attempting to start raylet with .{0,40}_visible_devices contains
      invalid literal for int\(\) with base 10: (?:gpu|mig)-

  - cause: visible-devices-conflict
    seen: Two ranks were given the same GPU.
    says: |
      duplicate gpu detected: rank|multiple ranks are using the same gpu
    fix: >-
      Give each rank a GPU of its own. Check that HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES shows
      enough cards, and that only one of the two is set.

  - cause: version-skew
    seen: A build for NVIDIA cards is installed on a machine with an AMD card.
    says: |
      found no nvidia driver on your system|libcuda\.so(?:\.1)?: cannot open shared object
    given:
      - $amd_card
    unless: |
      $nvidia_card
    survivable: true
    in_warnings: false
    fix: Install the ROCm builds of PyTorch and of the server.

  - cause: version-skew
    seen: vLLM found no GPU because it is a build for NVIDIA cards, on a machine with an AMD card.
    says: |
      lib(?:cudart|cuda|cublas|nvrtc|c10_cuda|torch_cuda)\.so[.\d]*: cannot open shared object
    given:
      - $no_gpu
      - $rocm
    unless: $nvidia_card
    survivable: true
    fix: Install the ROCm builds of PyTorch and of the server.

  - cause: cuda-after-fork
    seen: A forked process tried to use the GPU that its parent had opened.
    says: |
      cannot re-initialize (?:cuda|hip|xpu) in forked subprocess
      with multiprocessing, you must use the spawn start method
    survivable: true
    in_warnings: false

  - cause: bad-setting
    seen: Each spawned worker ran the script's own work again.
    says: |
      start a new process before the current process has finished its bootstrapping
    fix: >-
      Put the script's own work under `if __name__ == '__main__':`.

  - cause: gpu-not-accessible
    seen: The driver is absent, or its device files cannot be opened.
    says: |
      unable to open /dev/kfd
      /dev/(?:kfd|dri/renderd\d+|nvidia\w+):? (?:permission denied|no such file)
      (?:permission denied|operation not permitted): /dev/(?:kfd|dri|nvidia)
      rock module is not loaded
      is not member of (?:render|video) group
      amdgpu not found in modules|amdsmi_status_(?:driver_not_loaded|no_perm)
      found no nvidia driver on your system
      nvidia driver was not detected
      couldnt communicate with the nvidia driver
      failed to initialize nvml: (?:unknown error|insufficient perm|gpu access blocked)
      could not select device driver
      nvmlerror_(?:drivernotloaded|nopermission)|nvml error: driver not loaded
    survivable: true

  - cause: gpu-not-accessible
    seen: NVIDIA's driver library is not in this container, or not on this machine.
    says: |
      (?:importerror[:(]|oserror:) libcuda\.so(?:\.1)?: cannot open shared object
    survivable: true

  - cause: visible-devices-conflict
    seen: A rank found no GPU, with two of the variables that choose GPUs set at once.
    says: |
      $bad_ordinal
      $no_gpu
    given:
      - $rocr_set
      - $hip_or_cuda_set
    confidence: likely

  - cause: visible-devices-conflict
    seen: A rank asked for a GPU that Ray had hidden from it.
    says: $bad_ordinal
    given:
      - $under_ray
    confidence: likely

  - cause: visible-devices-conflict
    seen: A rank asked for a GPU beyond those that it was allowed to see.
    says: $bad_ordinal
    given:
      - $any_visible
    confidence: likely

  - cause: visible-devices-conflict
    seen: A rank asked for a GPU beyond those that its variable lists.
    says: $bad_index
    given:
      - |
        indexerror: list index out of range
    confidence: likely

  - cause: not-enough-gpus
    seen: A rank asked for a GPU that this machine does not have.
    says: $bad_ordinal
    unless: |
      $any_visible
      $under_ray
    confidence: likely

  - cause: gpu-not-accessible
    seen: The program found no GPU.
    says: $no_gpu
    confidence: likely
    survivable: true

  - cause: gpu-not-accessible
    seen: vLLM recognised no GPU, and this build has no code for a CPU.
    says: no platform detected, vllm is running on unspecifiedplatform
    confidence: possible
    survivable: true

  - cause: driver-mismatch
    seen: CUDA could not count the cards.
    says: unexpected error from cudagetdevicecount
    confidence: possible
    survivable: true

  - cause: not-enough-gpus
    seen: NVML was asked about a card that it does not list.
    says: nvmlerror_invalidargument
    confidence: possible
    survivable: true

  - cause: driver-mismatch
    seen: The driver could not tell ROCm the card's free memory, as one that is too old cannot.
    says: hsa_amd_agent_info_memory_avail query failed
    confidence: likely
    survivable: true
