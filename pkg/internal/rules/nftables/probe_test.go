package nftables

import "testing"

func TestNoNATChainBeforeLinux418(t *testing.T) {
	for release, harmful := range map[string]bool{
		"3.10.0-1160.el7.x86_64": true, "4.4.302+": true, "4.17.19": true, "unknown": true,
		"4.18.0-553.el8": false, "5.2.0": false, "10.1": false,
	} {
		if natChainIsHarmful(release) != harmful {
			t.Errorf("%s: want %t", release, harmful)
		}
	}
}
