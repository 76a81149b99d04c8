# yamllint disable
end-of-epoch: true
frozen: skip
unixtime: 1.0
