# Every key is checked against deepinv/app/config.py before any work starts.
defaults:
  - _self_
  - synthesis: auto
  - student: fashion
  - task: distill
  - model: fashion
  - verifier: none
  - prior: none
  - optional pairing: ${task}-${student}
  - experiment: null
  - optional pairing@_global_: ${experiment}-${task}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output_dir: null # null: a new folder under outputs/. An unfinished job in it is resumed
seed: 0
precision: auto # fp64, fp32, bf16, or fp16. auto: bf16 where the hardware computes in it, else fp32
compile: auto # torch.compile the teacher in synthesis: true, false or cuda_graphs. auto: in long CPU jobs
controls: false # true repeats a distillation or quantization from white and 1/f noise, and from real images
share_real_images: false # true lets report.html and wandb show a sample of your own images
log_every: 50 # in steps; the first and the last step are logged too
checkpoint_every: auto # in steps. auto: 100, or rarer to take under 1% of the time. Signals save too

# model=, student=, verifier= and prior= choose a source: fashion, timm, torchvision, huggingface,
# custom or onnx.
model: &network
  name: null # the architecture or checkpoint, as the source calls it
  factory: null # for custom: file.py:function or module:function
  options: {} # keywords for the source or factory, as in +student.options.dropout=0.1
  weights: null # a checkpoint, in place of the source's own weights; for onnx, the file
  weights_key: null # which set of weights in that checkpoint, as a key or a prefix
  trust_pickle: false # true lets that checkpoint run code as it loads
  input_size: null # [channels, height, width]. null, here and below: from the model's metadata
  mean: null # per channel, in the network's own order and scale
  std: null
  channel_order: null # rgb or bgr. Without metadata, rgb
  scale: null # 1 or 255: the value of white before mean and std apply. Without metadata, 1
  output: auto # or classification, multilabel, segmentation, embedding, raw
  classes: null # their names in the order of the outputs: a list, or a file with one on each line
  resize: null # crop or stretch: how a photograph of another size is fitted. Without metadata, crop
  crop: null # the central share of a photograph to score on, if it needs resizing
student: # also student=pruned
  <<: *network
  ratio: null # for pruned: the share of multiply-accumulates to remove
verifier: *network # judges task=invert's images, and has no part in making them
prior: *network # a network with BatchNorm, whose statistics shape the images too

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
  data: null # images, in class folders or not, or t10k IDX files. null: for model=fashion, bundled ones
  every: 500 # training steps between scores and image grids
  batch_size: 64 # per rank
  holdout: 32 # synthetic images that a compression never sees, for its fidelity and verdict
  metric: null # file.py:function, which maps (model, eval.data) to a score. Higher is better

wandb:
  mode: auto # auto: WANDB_MODE if set, else online when logged in. Or online, offline, disabled
  project: null # null: WANDB_PROJECT, or deepinv
  entity: null # null: WANDB_ENTITY, or your default one
  name: null # null: WANDB_NAME, or one that wandb makes up
  group: null # null: WANDB_RUN_GROUP, or with --multirun one for the sweep
  artifacts: false # true also logs the final model or the images as an artifact

# The run folder is output_dir, so Hydra writes nothing of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  job:
    name: deepinv
    chdir: false
  help:
    app_name: deepinv
    template: |
      deepinv recovers images from a trained vision model, and uses them to quantize, prune or
      distil the model without its training data.

      Usage
        deepinv [key=value ...]                                    one process
        torchrun --nproc_per_node=8 -m deepinv [key=value ...]     eight GPUs
      In a clone, train.py takes the same settings.

      Try first, on the bundled Fashion-MNIST model; no network is needed
        deepinv task.steps=300                 distil it into a smaller student
        deepinv task=invert                    see what it remembers

      Tasks
        task=distill     train a student on synthetic images (the default)
          student=pruned student.ratio=0.3     prune the model by that share of its work instead
        task=invert      write labelled images
        task=quantize    write an ONNX model with task.weight_bits=8 or 4
          student=pruned student.ratio=0.3     prune it first, on the same images
        task=calibrate   write a calibration set for another toolchain
        task=inspect     measure how far the images in task.data are from the model's statistics
        task=ntk         compute the tangent kernel on the images in task.data
        task=pretrain    train a teacher on the real images in task.data

      Your own model; student=, verifier= and prior= take the same keys
        model=timm model.name=resnet18.a1_in1k                     after: pip install timm
        model=torchvision model.name=resnet50
        model=huggingface model.name=microsoft/resnet-50           after: pip install transformers
        model=custom model.factory=my_net.py:build model.weights=net.pth
            'model.input_size=[3,32,32]' 'model.mean=[0.5,0.5,0.5]' 'model.std=[0.25,0.25,0.25]'
        model=onnx model.weights=net.onnx 'model.mean=[0]' 'model.std=[1]' model.channel_order=bgr
        model.weights_key=ema        one of several sets of weights in the checkpoint
        model.classes=labels.txt     the names of its classes, one on each line

      Common settings
        output_dir=runs/a      the results go here, by default under outputs/. Open report.html
                               The same command with the same folder resumes a stopped job
        task.steps=N           more steps, better results. A distillation's default follows the model
        experiment=quick       a first look, with a quarter of the work
        task.images=N          how many to make, for invert and quantize
        task.micro_batch=N     less memory in synthesis, with the same result
        eval.data=photos/      real images, for scoring only
        seed=N                 precision=auto|fp32|bf16            wandb.mode=auto|offline|disabled
      A setting that the job has no use for gets a warning.

      More
        deepinv task=invert --cfg job      print every setting of a job, and stop
        deepinv --multirun seed=0,1,2      a sweep, as one wandb group
        The manual is README.md and docs/ in the source.
