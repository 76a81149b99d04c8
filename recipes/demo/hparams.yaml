# Tell the pitch of a noisy tone. The model is far larger than the task needs,
# so that its checkpoint is worth measuring.

seed: 1234
__set_seed: !apply:speechbrain.utils.seed_everything [!ref <seed>]
output_folder: !ref results/demo/<seed>
save_folder: !ref <output_folder>/save

# Data
sample_rate: 16000
tone_seconds: 0.5
pitches: [220, 330, 440, 660, 880, 1320, 1760, 2640]
noise_level: 1.0
tones_per_split:
    train: 128
    valid: 64
    test: 64

# Training
number_of_epochs: 4
batch_size: 32
lr: 0.0001
weight_decay: 0.01
# The optimizer's settings for which this file, and not the checkpoint, counts on a resume.
keep_settings: []
# So many of the latest are kept, and so many of the best.
ckpts_to_keep: 1
train_loader:
    batch_size: !ref <batch_size>
    shuffle: True
eval_loader:
    batch_size: !ref <batch_size>

# Model
n_mels: 40
dnn_blocks: 3
dnn_neurons: 4096

compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_mels: !ref <n_mels>

encoder: !new:speechbrain.lobes.models.VanillaNN.VanillaNN
    input_shape: [null, null, !ref <n_mels>]
    dnn_blocks: !ref <dnn_blocks>
    dnn_neurons: !ref <dnn_neurons>

classifier: !new:speechbrain.nnet.linear.Linear
    input_size: !ref <dnn_neurons>
    n_neurons: !apply:len [!ref <pitches>]

model: !new:torch.nn.Sequential
    - !ref <encoder>
    - !ref <classifier>

modules:
    compute_features: !ref <compute_features>
    model: !ref <model>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    weight_decay: !ref <weight_decay>

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:lowmem_ckpt.Checkpointer
    checkpoints_dir: !ref <save_folder>
    keep_settings: !ref <keep_settings>
    recoverables:
        model: !ref <model>
        counter: !ref <epoch_counter>

train_logger: !new:speechbrain.utils.train_logger.FileTrainLogger
    save_file: !ref <output_folder>/train_log.txt
