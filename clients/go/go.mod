module regatta-go

go 1.24
