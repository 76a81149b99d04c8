__set_seed: !apply:speechbrain.utils.seed_everything [1]
output_folder: results
save_folder: !ref <output_folder>/save
train_log: !ref <output_folder>/log.txt
mirror: null
storage_options: {endpoint: null, access_key_id: a, secret_access_key: b}

# The name of a Brain in train.py.
fault: null
epochs: 100
validates: True
loader:
    batch_size: 2
    shuffle: True
    num_workers: 0
    persistent_workers: False
    multiprocessing_context: null

model: !new:torch.nn.Sequential
    - !new:torch.nn.Linear [4, 8]
    - !new:torch.nn.Dropout [0.2]
    - !new:torch.nn.BatchNorm1d [8]
head: !new:torch.nn.Linear [8, 1]
counter: !new:speechbrain.utils.epoch_loop.EpochCounter [!ref <epochs>]

checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <save_folder>
    recoverables:
        model: !ref <model>
        head: !ref <head>
        counter: !ref <counter>
    mirror: !ref <mirror>
    storage_options: !ref <storage_options>
