package qemu

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
)

// decompressKernel writes the ELF kernel that a bzImage holds. QEMU boots that directly, which saves an emulated guest
// the seconds that it would take to decompress itself.
func decompressKernel(ctx context.Context, bzImage, out string) error {
	image, err := os.ReadFile(bzImage)
	if err != nil {
		return err
	}
	compressed, err := payload(image)
	if err != nil {
		return fmt.Errorf("%s: %w", bzImage, err)
	}
	program := "zstd"
	if bytes.HasPrefix(compressed, []byte("\xfd7zXZ")) {
		program = "xz"
	}
	kernel, err := tool(ctx, "", compressed, program, "--decompress", "--stdout")
	if err != nil {
		return err
	}
	return os.WriteFile(out, kernel, 0o644)
}

// payload returns the compressed kernel in a bzImage, by the header fields of the x86 boot protocol.
func payload(image []byte) ([]byte, error) {
	const (
		setupSectors, payloadOffset, payloadLength = 0x1f1, 0x248, 0x24c
		sectorSize                                 = 512
		// The kernel's build appends the uncompressed size, which is no part of the stream.
		trailerSize = 4
	)
	if len(image) < payloadLength+4 {
		return nil, errors.New("too short for a kernel image")
	}
	start := (1+int(image[setupSectors]))*sectorSize + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	length := int(binary.LittleEndian.Uint32(image[payloadLength:]))
	if length < trailerSize || start+length > len(image) {
		return nil, errors.New("its header points outside the image")
	}
	return image[start : start+length-trailerSize], nil
}
