# The files of the virtual machine. node.py adds the kubelet, kube-proxy and their configuration.
ARG BASE
FROM ${BASE}
RUN printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update -qq \
    && apt-get install -qq --no-install-recommends \
        busybox-static containerd containernetworking-plugins dnsmasq-base iproute2 iptables kmod runc socat \
    && update-alternatives --set iptables /usr/sbin/iptables-legacy \
    && update-alternatives --set ip6tables /usr/sbin/ip6tables-legacy
# The kernel is unpacked, since installing it would build an initramfs for the machine that runs this.
RUN mkdir /kernel && cd /kernel \
    && apt-get download -qq $(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p') \
    && dpkg-deb --extract *.deb . && mv boot/vmlinuz-* /boot/vmlinuz && cp -rl lib/modules /lib/ \
    && rm -r /kernel && depmod $(ls /lib/modules) && apt-get clean
COPY initramfs /initramfs/init
RUN cd /initramfs && mkdir bin dev root && cp /bin/busybox bin/ \
    && modprobe --all --show-depends --set-version $(ls /lib/modules) virtio_pci virtio_blk crc32c_generic ext4 \
        | awk '$1 == "insmod" && !seen[$2]++ {print $2}' > order \
    && cp $(cat order) . && find . | busybox cpio -o -H newc > /boot/initramfs
COPY init /init
