# Every key is checked against deepinv/config.py before any work starts.
defaults:
  - _self_
  - synthesis: generator
  - student: fashion
  - task: distill
  - model: fashion
  - verifier: none
  - optional pairing: ${task}-${student}
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output_dir: null # null: a new folder under outputs/
seed: 0
precision: auto # fp64, fp32, bf16, or fp16. auto: fp32, but invert and quantize synthesise in native bf16
compile: auto # torch.compile the teacher in synthesis: true, false or cuda_graphs. auto: in long CPU jobs
controls: false # true repeats a distillation or quantization from noise, and from real images
log_every: 50 # in steps; the first and the last step are logged too

# model=, student= and verifier= choose a source: fashion, timm, torchvision, huggingface or custom.
model: &network
  name: null # the architecture or checkpoint, as the source calls it
  factory: null # for custom: file.py:function or module:function
  options: {} # keywords for the source or factory, as in +student.options.dropout=0.1
  weights: null # a checkpoint, in place of the source's own weights
  trust_pickle: false # true lets that checkpoint run code as it loads
  input_size: null # [channels, height, width]. null, here and below: from the model's metadata
  mean: null # per channel, of images in [0, 1]
  std: null
  classes: null # their names, in the order of the outputs
  crop: null # the central share of a photograph to score on, if it needs resizing
student: # also student=pruned
  <<: *network
  ratio: null
verifier: *network # judges task=invert's images, and has no part in making them

statistics:
  scope: global # global: merge moments over ranks first. replica: average the ranks' losses
  divergence: kl # kl is scale-free. l2 is the paper's, and needs its weight tuned per model
  first_layer_weight: 1.0
  targets: null # moments that task=inspect saved, in place of the running statistics
  carry: 0.0 # the most that earlier batches weigh in the moments. 1: all images count alike

jvp:
  kind: norm # norm of the student's Jacobian, match with the teacher's, or none
  weight: 0.001
  every: 4 # the penalty runs on every k-th step, at k times the weight

eval:
  data: null # class folders of images, or t10k IDX files. null: for model=fashion, bundled ones
  every: 500 # training steps between scores and image grids
  batch_size: 250 # per rank

wandb:
  mode: auto # auto: WANDB_MODE if set, else online when logged in. Or online, offline, disabled
  project: deepinv
  entity: null
  name: null

# The run folder is output_dir, so Hydra writes nothing of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  job:
    name: deepinv
    chdir: false
