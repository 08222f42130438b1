package image

import (
	"encoding/binary"
	"math/bits"
	"slices"
)

// Rows is the columns of a table of holders, in the form that struct holder_table of bpf/redirector.h describes.
type Rows struct {
	// Codes has the number of each bucket's row, in CodeBits bits.
	Codes    []byte
	CodeBits int
	// Pool has each distinct row once, as Width backends.
	Pool  []byte
	Width int
}

// NewRows encodes columns of equal length. With no columns or no buckets, every flow leads to an empty row.
func NewRows(columns [][]uint16) Rows {
	distinct, codes := distinctRows(columns)
	r := Rows{CodeBits: bits.Len(uint(len(distinct) - 1))}
	for _, row := range distinct {
		r.Width = max(r.Width, len(row)/2)
	}
	r.Pool = slices.Repeat(Encode(noBackend), r.Width*len(distinct))
	for i, row := range distinct {
		copy(r.Pool[2*r.Width*i:], row)
	}
	// A code is written, and read, as part of four bytes.
	r.Codes = make([]byte, len(codes)*r.CodeBits/8+4)
	for bucket, code := range codes {
		bit := bucket * r.CodeBits
		word := r.Codes[bit/8:]
		binary.LittleEndian.PutUint32(word, binary.LittleEndian.Uint32(word)|code<<(bit%8))
	}
	return r
}

// distinctRows returns the bytes of each kind of row, and which of them each bucket has.
func distinctRows(columns [][]uint16) (distinct []string, codes []uint32) {
	if len(columns) == 0 || len(columns[0]) == 0 {
		columns = [][]uint16{{noBackend}}
	}
	codes = make([]uint32, len(columns[0]))
	known := map[string]uint32{}
	var row []uint16
	var encoded []byte
	for bucket, current := range columns[0] {
		row = append(row[:0], current)
		for _, column := range columns[1:] {
			if holder := column[bucket]; holder != noBackend && !slices.Contains(row, holder) {
				row = append(row, holder)
			}
		}
		encoded = encoded[:0]
		for _, backend := range row {
			encoded = binary.LittleEndian.AppendUint16(encoded, backend)
		}
		code, ok := known[string(encoded)]
		if !ok {
			code = uint32(len(distinct))
			distinct = append(distinct, string(encoded))
			known[distinct[code]] = code
		}
		codes[bucket] = code
	}
	return distinct, codes
}
