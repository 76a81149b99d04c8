# yamllint disable
brain_intra_epoch_ckpt: true
end-of-epoch: false
unixtime: 1798212548.4136095
