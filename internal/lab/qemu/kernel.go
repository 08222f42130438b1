package qemu

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// DefaultSeries is the oldest kernel that Fairlead supports.
const DefaultSeries = "6.1"

// metapackages names, for each series, the Debian package that depends on its
// newest image. The cloud images will not do: they have no 9p.
var metapackages = map[string]string{
	"6.1":  "linux-image-amd64",
	"6.12": "linux-image-6.12-amd64",
}

// bootModules are what init.sh needs before it can see the host's files.
var bootModules = []string{"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"}

//go:embed init.sh
var initScript []byte

// Kernel is an unpacked Debian kernel, ready to boot.
type Kernel struct {
	dir string
}

// Fetch returns the kernel of a series such as "6.1". The first call downloads
// it into the user's cache directory, and says so on progress.
func Fetch(ctx context.Context, series string, progress io.Writer) (*Kernel, error) {
	metapackage, ok := metapackages[series]
	if !ok {
		return nil, fmt.Errorf("no guest kernel %q: choose 6.1 or 6.12", series)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, fmt.Errorf("find a place for the guest kernel: %w", err)
	}
	k := &Kernel{dir: filepath.Join(cache, "fairlead", "guest", series)}
	if err := os.MkdirAll(k.dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := os.Create(k.path("lock"))
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, fmt.Errorf("lock %s: %w", lock.Name(), err)
	}

	err = k.once(k.path("root"), func(work, out string) error {
		fmt.Fprintf(progress, "Fetching Debian's %s kernel into %s\n", series, k.dir)
		return unpack(ctx, metapackage, work, out)
	})
	if err != nil {
		return nil, fmt.Errorf("fetch guest kernel %s: %w", series, err)
	}
	err = k.once(k.path("vmlinux"), func(_, out string) error { return decompressKernel(ctx, k.path("root/vmlinuz"), out) })
	if err != nil {
		return nil, fmt.Errorf("decompress the guest's kernel: %w", err)
	}
	err = k.once(k.initramfs(), func(work, out string) error { return k.buildInitramfs(ctx, work, out) })
	if err != nil {
		return nil, fmt.Errorf("build the guest's initramfs: %w", err)
	}
	return k, nil
}

func (k *Kernel) path(name string) string { return filepath.Join(k.dir, name) }

// initramfs is named for its inputs, so checkouts that differ can share a cache.
func (k *Kernel) initramfs() string {
	sum := sha256.Sum256(fmt.Append(nil, initScript, bootModules))
	return k.path(fmt.Sprintf("initramfs-%x", sum[:6]))
}

// once has build make target, unless it exists. An interrupted build leaves no
// target. The caller holds the lock.
func (k *Kernel) once(target string, build func(work, out string) error) error {
	if _, err := os.Stat(target); err == nil {
		return nil
	}
	work := k.path("work")
	if err := errors.Join(os.RemoveAll(work), os.Mkdir(work, 0o755)); err != nil {
		return err
	}
	defer os.RemoveAll(work)
	out := filepath.Join(work, "out")
	if err := build(work, out); err != nil {
		return err
	}
	return os.Rename(out, target)
}

var imageDependency = regexp.MustCompile(`Depends: (linux-image-(\S+))`)

// unpack leaves vmlinuz and lib/modules in out.
func unpack(ctx context.Context, metapackage, work, out string) error {
	depends, err := tool(ctx, work, nil, "apt-cache", "depends", metapackage)
	match := imageDependency.FindSubmatch(depends)
	if match == nil {
		return errors.Join(fmt.Errorf("apt knows no %s: run `apt-get update`, on Debian 12 for amd64", metapackage), err)
	}
	image, release := string(match[1]), string(match[2])
	if _, err := tool(ctx, work, nil, "apt-get", "download", image); err != nil {
		return fmt.Errorf("%w\nif the package is gone, run `apt-get update`", err)
	}
	// Sound, graphics and the drivers of real hardware are most of the package.
	const extract = `mkdir "$1" && dpkg-deb --fsys-tarfile ./*.deb | tar -xC "$1" \
		--exclude=kernel/sound --exclude='kernel/drivers/'{gpu,media,scsi,usb,infiniband,iio,staging} \
		--exclude='kernel/drivers/net/'{ethernet,wireless}`
	if _, err := tool(ctx, work, nil, "bash", "-o", "pipefail", "-c", extract, "bash", out); err != nil {
		return err
	}
	if _, err := tool(ctx, work, nil, "/sbin/depmod", "-b", out, release); err != nil {
		return err
	}
	return os.Rename(filepath.Join(out, "boot", "vmlinuz-"+release), filepath.Join(out, "vmlinuz"))
}

func (k *Kernel) buildInitramfs(ctx context.Context, work, out string) error {
	busybox, err := staticBusybox()
	if err != nil {
		return err
	}
	releases, err := os.ReadDir(k.path("root/lib/modules"))
	if err != nil || len(releases) != 1 {
		return errors.Join(fmt.Errorf("%s is damaged: delete it", k.dir), err)
	}
	plan, err := tool(ctx, work, nil, "/sbin/modprobe", slices.Concat(
		[]string{"-C", os.DevNull, "-d", k.path("root"), "-S", releases[0].Name(), "--show-depends", "-a"}, bootModules)...)
	if err != nil {
		return err
	}

	files := map[string][]byte{"init": initScript, "busybox": busybox}
	for i, path := range loadOrder(string(plan)) {
		module, err := tool(ctx, work, nil, "xz", "--decompress", "--force", "--stdout", path)
		if err != nil {
			return err
		}
		files[fmt.Sprintf("modules/%02d.ko", i)] = module
	}
	if err := os.Mkdir(filepath.Join(work, "modules"), 0o755); err != nil {
		return err
	}
	names := "modules\n"
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(work, name), content, 0o755); err != nil {
			return err
		}
		names += name + "\n"
	}
	archive, err := tool(ctx, work, []byte(names), "busybox", "cpio", "-o", "-H", "newc")
	if err != nil {
		return err
	}
	return os.WriteFile(out, archive, 0o644)
}

// loadOrder lists, once each, the files in the output of modprobe --show-depends.
func loadOrder(plan string) []string {
	var paths []string
	for line := range strings.Lines(plan) {
		path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod ")
		if ok && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func staticBusybox() ([]byte, error) {
	const path = "/bin/busybox"
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("%w: install busybox-static", err)
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if program.Section(".interp") != nil {
		return nil, fmt.Errorf("%s needs shared libraries: install busybox-static", path)
	}
	return content, nil
}

// tool runs a program on the host and returns its output.
func tool(ctx context.Context, dir string, stdin []byte, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, bytes.NewReader(stdin), &stderr
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
