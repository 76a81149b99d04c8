# yamllint disable
end-of-epoch: true
loss: 0.25
unixtime: 1.0
