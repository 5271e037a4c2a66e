// Feed makes a node's cluster store what the JSON on its standard input says.
// It stands in for ip-masq-kube in the integration specs, which cannot import the store.
// It is in no binary that ships.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"ip-masq/pkg/internal/store/facts"
)

type input struct {
	DataDir string
	Pods    []struct {
		facts.PodID
		Labels facts.Labels
	}
	Namespaces map[string]facts.Labels
	Node       facts.Labels
	Ranges     *facts.Ranges
	// OnDemand holds the ranges back until they are wanted, and a list's time longer.
	OnDemand bool
}

func main() {
	if err := feed(); err != nil {
		log.Fatal(err)
	}
}

func feed() error {
	var in input
	if err := json.NewDecoder(os.Stdin).Decode(&in); err != nil {
		return err
	}
	store := facts.Store{Dir: in.DataDir}.Cluster()
	w, err := store.Writer()
	if err != nil {
		return err
	}
	defer w.Close()
	pods := map[facts.PodID]facts.Labels{}
	for _, pod := range in.Pods {
		pods[pod.PodID] = pod.Labels
	}
	err = errors.Join(w.SetPods(pods), w.SetNamespaces(in.Namespaces))
	if in.Node != nil {
		err = errors.Join(err, w.SetNode("node", in.Node))
	}
	if in.OnDemand {
		fmt.Println("running")
		for !store.RangesWanted() {
			time.Sleep(10 * time.Millisecond)
		}
		time.Sleep(300 * time.Millisecond)
	}
	return errors.Join(err, w.SetRanges(in.Ranges))
}
