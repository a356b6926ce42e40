# Every key, with its type, default and meaning, is in deepinv/options.py or in its task's module in
# deepinv/jobs/tasks/. The choices of the groups below come from there too, and a folder given as
# --config-dir may add its own.
defaults:
  - settings
  - _self_
  - task: distill
  - synthesis: null
  - model: null
  - student: null
  - verifier: null
  - prior: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The run folder is output_dir, so Hydra writes nothing of its own.
hydra:
  searchpath: [deepinv://tasks]
  output_subdir: null
  run:
    dir: .
  sweep:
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
        task=distill     train a smaller network on synthetic images (the default)
        task=prune       remove channels: task.ratio=0.3 cuts 30% of the model's arithmetic
          task.ratio=auto                      as much as its estimate allows
        task=invert      write labelled images that the model takes for its training data
        task=quantize    write an ONNX model with task.weight_bits=8 or 4
          task.ratio=0.3                       prune it first, on the same images
          'task.exclude=[head,layer2.*]'       keep these layers as they are, also in pruning
          task.target=onnxruntime              or openvino: a file that is fast in that runtime
          task.target=litert                   write model.tflite, for phones and boards
          task.integer_only=true               leave no float operator in the file, for NPUs
        task=compare     judge another tool's file against the model: task.candidate=int8.onnx
                         or a .tflite, .pt2 or OpenVINO .xml file, or device.py:function
        task=calibrate   write a calibration set for another toolchain
        task=inspect     measure how far the images in task.data are from the model's statistics
          task.reference=trusted/              test them for drift, also against a saved monitor
          task.follow=true                     go on with the files that arrive, until stopped
        task=ntk         compute the tangent kernel on the images in task.data
        task=pretrain    train a teacher on the real images in task.data

      Your own model; student=, verifier= and prior= take the same keys
        model=timm model.name=resnet18.a1_in1k                     after: pip install timm
        model=torchvision model.name=resnet50
        model=huggingface model.name=microsoft/resnet-50           after: pip install transformers
        model=custom model.factory=my_net.py:build model.weights=net.pth
            'model.input_size=[3,32,32]' 'model.mean=[0.5,0.5,0.5]' 'model.std=[0.25,0.25,0.25]'
        model=onnx model.weights=net.onnx 'model.mean=[0.5]' 'model.std=[0.5]'
            mean and std must be those of its training; 0.5 and 0.5 give inputs from -1 to 1
        model.channel_order=bgr      if it was trained on BGR images
        model.output=regression      its kind of output, if the plan's guess is wrong
        model.weights_key=ema        one of several sets of weights in the checkpoint
        model.classes=labels.txt     the names of its classes, one on each line
        --config-dir my_conf model=my_net      read these keys from my_conf/model/my_net.yaml

      Common settings
        output_dir=runs/a      the results go here, by default under outputs/. Open report.html
                               The same command with the same folder resumes a stopped job
        dry_run=true           check the model, print the plan and its time, and write nothing
        task.effort=2          twice the usual work, for a better result
        experiment=quick       a first look, with a quarter of the work
        task.steps=N           the exact number of steps
        task.images=N          how many images to make
        task.own_images=DIR    a few of your unlabelled images, to use beside the synthetic ones
        task.micro_batch=N     less memory in synthesis, with the same mathematics
        eval.data=photos/      real images, for scoring only
        hardware.gpus=8        plan for so many GPUs, which is otherwise measured
        seed=N                 precision=auto|fp32|bf16            wandb.mode=auto|offline|disabled
      The plan is your settings, with the others chosen to suit the model. What you give always
      wins, and a setting that the job has no use for gets a warning.

      More
        deepinv task=invert --cfg job      list every key of a task, and stop
        deepinv --multirun seed=0,1,2      a sweep, as one wandb group
        The manual is README.md and docs/ in the source.
