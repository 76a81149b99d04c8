# yamllint disable
end-of-epoch: true
unixtime: 1.5
