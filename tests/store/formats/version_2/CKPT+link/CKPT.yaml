# yamllint disable
end-of-epoch: true
frozen: link
unixtime: 2.0
